"""A `torch.compile` backend that turns PyTorch programs into few, wide Triton kernels."""
