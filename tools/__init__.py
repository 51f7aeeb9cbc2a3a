"""Programs for the project's developers. They aren't installed."""
