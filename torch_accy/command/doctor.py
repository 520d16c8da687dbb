"""`torch-accy doctor`: what is installed, whether a kernel runs, and what is missing."""

import os
import platform
import shutil
import sysconfig
from importlib.metadata import distributions
from pathlib import Path

import torch

import torch_accy
from torch_accy.target import find_target


def doctor(needs_gpu: bool) -> int:
    """Prints a line for each check, and returns the exit status."""
    device, status = torch.device("cuda" if torch.cuda.is_available() else "cpu"), 0
    optional = () if needs_gpu or device.type == "cuda" else (_card, _toolchain)
    for check in (_versions, _card, _toolchain, _compiler, _kernel):
        try:
            verdict, detail = "ok", check(device)
        except Exception as error:  # whatever is broken, the other checks go on
            verdict, detail = "missing" if check in optional else "FAILED", str(error).strip()
            status |= check not in optional
        print(f"{check.__name__[1:]:10} {verdict:8} {detail}".splitlines()[0], flush=True)
    return status


def _versions(device: torch.device) -> str:
    names = "torch-accy", "torch", "triton", "transformers"
    found = [f"{x} {next((d.version for d in distributions(name=x)), 'absent')}" for x in names]
    return ", ".join([*found, f"CUDA {torch.version.cuda}", f"Python {platform.python_version()}"])


def _card(device: torch.device) -> str:
    if torch.version.cuda is None:
        raise RuntimeError("this torch was built without CUDA: install a CUDA build")
    if device.type != "cuda":
        raise RuntimeError("no CUDA device: check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
    target = find_target("auto", device)
    return f"{torch.cuda.get_device_name()}, sm_{target.arch}, with the schedules of {target.name}"


def _toolchain(device: torch.device) -> str:
    """Triton builds the code that launches kernels on a card."""
    if not (compiler := os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise RuntimeError("Triton needs a C compiler: install gcc, or set CC")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise RuntimeError("Triton needs Python.h: install Python's development package")
    return f"{compiler} and Python.h"


def _softmax(x: torch.Tensor) -> tuple[torch.Tensor, bool]:
    return (2 * x).softmax(-1), torch.compiler.is_compiling()


def _compiler(device: torch.device) -> str:
    report = torch_accy.explain(_softmax)(torch.zeros(4, 256, device=device))
    if not report.launches:
        raise RuntimeError("torch.compile is off: unset TORCHDYNAMO_DISABLE, TORCH_COMPILE_DISABLE")
    registers, _ = report.graphs[0].steps[0].resources
    return f"a softmax compiles to machine code for {report.target}, with {registers} registers"


def _kernel(device: torch.device) -> str:
    x = torch.randn(4, 256, device=device)
    compiled = torch.compile(_softmax, backend="accy", options={"strict": True, "interpret": True})
    result, is_compiled = compiled(x)
    if not is_compiled or not torch.allclose(result, _softmax(x)[0], rtol=1e-4):
        raise RuntimeError("it differs from eager's" if is_compiled else "it was not compiled")
    return f"it matches eager {'on the card' if x.is_cuda else 'in the interpreter, which is slow'}"
