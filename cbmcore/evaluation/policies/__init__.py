"""Intervention policies, which choose the concept to ask about next."""
