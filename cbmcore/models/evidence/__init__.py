"""The evidence model, which is our own."""
