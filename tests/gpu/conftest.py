"""What only a card can show. On the CPU the same programs run in the interpreter."""

import functools

import pytest
import torch

from torch_accy.errors import warn_once


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    warn_once.cache_clear()
    torch.compiler.reset()
    yield
    torch.compiler.reset()  # gives up the memory of CUDA graphs


@pytest.fixture
def compile_in(device):
    """`torch.compile` refuses options beside a mode, so the backend is given them itself."""

    def compile_in(mode, fn, *, strict=True, fullgraph=True, dynamic=False, **options):
        options |= {"strict": strict}
        if device.type == "cpu":
            options |= {"interpret": True, "target": "h100"}
        backend = functools.partial(torch._dynamo.lookup_backend("accy"), options=options)
        return torch.compile(fn, backend=backend, mode=mode, fullgraph=fullgraph, dynamic=dynamic)

    return compile_in
