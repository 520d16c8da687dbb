"""Kernel IR to Triton source, and a plan to its host function. Nothing is decided here."""
