"""Checks that refuse or repair a dataset before it can inflate a score."""
