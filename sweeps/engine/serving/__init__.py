"""The correction page: `cbmsweep serve`."""
