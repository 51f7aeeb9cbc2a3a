"""Placing jobs on Ray Tune and Ray Train."""
