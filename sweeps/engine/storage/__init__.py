"""Writing to a results folder, one process at a time."""
