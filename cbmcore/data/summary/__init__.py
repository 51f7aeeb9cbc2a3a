"""The output of `describe`."""
