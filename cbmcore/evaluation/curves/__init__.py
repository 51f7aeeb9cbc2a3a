"""Correction curves: the score after each answer, and when to stop asking."""
