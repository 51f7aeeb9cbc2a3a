"""Grouping runs, and the statistics and fits on their results."""
