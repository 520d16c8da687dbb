"""Every name of torch that is not public, so that a new version of torch breaks one file."""

from __future__ import annotations

import torch

# The launch path. These take and return a device's index, and are far quicker than `torch.cuda`.
exchange_cuda_device = torch.cuda._exchange_device
restore_cuda_device = torch.cuda._maybe_exchange_device  # makes no context on the old device


def current_cuda_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)
