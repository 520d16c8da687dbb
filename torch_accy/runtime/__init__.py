"""Runs kernel source: compiled on a CUDA device, or interpreted on CPU tensors."""
