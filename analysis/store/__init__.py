"""The results format, and reading it."""
