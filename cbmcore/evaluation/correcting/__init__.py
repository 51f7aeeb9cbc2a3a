"""Correcting concepts: the policies that choose, and the curves that result."""
