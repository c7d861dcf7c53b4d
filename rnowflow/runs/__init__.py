"""The files of a run: its folder, its checkpoints and its records, and their copy in a tracker."""
