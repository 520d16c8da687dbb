import os
import shutil
import tempfile

import pytest
import torch

from torch_accy import caching


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default="cpu",
        choices=("cpu", "cuda"),
        help="where tests/kernels, tests/differential and tests/gpu run; cpu is the interpreter",
    )


def pytest_configure(config):
    """Tests see neither the user's cache nor their tables, and share only the cubins."""
    if not hasattr(config, "workerinput"):
        os.environ["TORCH_ACCY_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="torch_accy_tests_")
        os.environ.pop("TORCH_ACCY_TUNING_TABLE", None)
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture(autouse=True)
def _no_earlier_plans(monkeypatch, request):
    """Graphs go through the cache as users' do, but find none that another test left."""
    real = caching.key_of
    monkeypatch.setattr(
        caching, "key_of", lambda *args: (key := real(*args)) and f"{key} {request.node.nodeid}"
    )


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
