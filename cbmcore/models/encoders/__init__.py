"""Backbones, which turn images and texts into features."""
