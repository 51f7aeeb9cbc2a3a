"""Text inputs, and their tokens."""
