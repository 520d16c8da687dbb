import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.delenv("TORCH_ACCY_TARGET", raising=False)
    # A function that meets Dynamo's limit would run eagerly, and so agree with eager.
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield
