"""Backbones, the model protocol, and one file per model."""
