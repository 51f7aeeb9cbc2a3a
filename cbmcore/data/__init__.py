"""The one dataset type, reading it, and ranking its concepts."""
