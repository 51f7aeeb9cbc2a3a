"""One file for each baseline, and what they share."""
