"""The HTML report. `python -m analysis.report` writes it."""
