"""What only a card can show. On the CPU the same programs run in the interpreter."""

import functools

import pytest
import torch

import torch_accy  # noqa: F401  Registers the backend where the package is not installed.


@pytest.fixture(autouse=True)
def _nothing_compiled_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_ACCY_CACHE_DIR", str(tmp_path / "cache"))
    torch.compiler.reset()
    yield
    torch.compiler.reset()  # gives up the memory of CUDA graphs


@pytest.fixture
def compile_in(device):
    """`torch.compile` refuses options beside a mode, so the backend is given them itself."""

    def compile_in(mode, fn, *, strict=True, fullgraph=True, dynamic=False):
        options = {"strict": strict, "interpret": device.type == "cpu"}
        backend = functools.partial(torch._dynamo.lookup_backend("accy"), options=options)
        return torch.compile(fn, backend=backend, mode=mode, fullgraph=fullgraph, dynamic=dynamic)

    return compile_in
