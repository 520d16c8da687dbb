"""Every name of torch that is not public, so that a new version of torch breaks one file."""

from __future__ import annotations

from typing import Any

import torch
import torch._decomp
import torch.utils._sympy.functions

# The launch path. These take and return a device's index, and are far quicker than `torch.cuda`.
exchange_cuda_device = torch.cuda._exchange_device
restore_cuda_device = torch.cuda._maybe_exchange_device  # makes no context on the old device


def current_cuda_stream(index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(index)


# The front end.
OpOverload = torch._ops.OpOverload
core_aten_decompositions = torch._decomp.core_aten_decompositions
get_decompositions = torch._decomp.get_decompositions
# Sizes are built from the functions that PyTorch uses, so that equal sizes look equal.
FloorDiv: Any = torch.utils._sympy.functions.FloorDiv
Max: Any = torch.utils._sympy.functions.Max
Min: Any = torch.utils._sympy.functions.Min


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


# Allocation and views without the dispatcher. The CUDA one uses the current device.
allocate_cpu: Any = torch._C._dynamo.guards._empty_strided_cpu
allocate_cuda: Any = torch._C._dynamo.guards._empty_strided_cuda
reinterpret: Any = torch._C._dynamo.guards._reinterpret_tensor
