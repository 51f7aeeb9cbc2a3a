"""Carrying out one job."""
