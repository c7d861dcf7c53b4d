"""The logic of the commands and the Python API, as functions that return results, print nothing and never exit."""
