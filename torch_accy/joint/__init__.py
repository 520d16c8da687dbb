"""Rewrites of FX graphs that must see forward and backward together. See docs/training.md."""
