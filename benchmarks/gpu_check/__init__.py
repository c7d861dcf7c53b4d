"""The most important checks of a GPU machine, in order and within a time limit. Nothing is downloaded."""
