"""Kernel kinds. Each builds a block's kernel IR from a body and a schedule."""
