"""The pieces that models are built from."""
