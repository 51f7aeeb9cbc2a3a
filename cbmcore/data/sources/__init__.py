"""One file for each built-in dataset."""
