"""Fits and bounds on the stored figures. Each takes plain arrays."""
