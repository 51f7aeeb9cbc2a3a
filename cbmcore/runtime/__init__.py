"""The machine that the code runs on: its cache, its device, and its progress output."""
