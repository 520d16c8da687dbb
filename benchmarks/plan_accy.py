"""Sets torch_accy's plan for each workload beside Inductor's. Needs no GPU."""

# ruff: noqa: E402
from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import pretend_h100

pretend_h100.install()  # before Dynamo binds the functions of torch.cuda

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_accy
from benchmarks.workloads import WORKLOADS, Workload


@dataclass(frozen=True)
class Comparison:
    """Ratios are Inductor's figure over ours, so above 1 is better."""

    name: str
    launches: float
    bytes: float
    fallbacks: int
    spills: int


def report_of(workload: Workload) -> torch_accy.Report:
    with FakeTensorMode(allow_non_fake_inputs=True), torch.set_grad_enabled(workload.backward):
        fn, args = workload.build("cuda", "full")
        return torch_accy.explain(fn, target="h100", backward=workload.backward)(*args)


def compare(name: str, ours: dict[str, Any], inductor: dict[str, Any]) -> Comparison:
    steps = [step for graph in ours["graphs"] for step in graph["steps"]]
    return Comparison(
        name,
        launches=inductor["launches"] / ours["launches"],
        bytes=(inductor["bytes"] + inductor["reread_bytes"]) / ours["bytes"],
        fallbacks=sum(step["kind"] == "fallback" for step in steps),
        spills=sum(bool(step.get("spill_bytes")) for step in steps),
    )


def show(rows: list[Comparison]) -> None:
    print(f"{'Inductor / accy':30} launches   bytes  fallbacks  kernels that spill")
    for r in rows:
        print(f"{r.name:30} {r.launches:8.2f} {r.bytes:7.2f} {r.fallbacks:10} {r.spills:7}")
    launches = geometric_mean(r.launches for r in rows)
    print(f"{'geometric mean':30} {launches:8.2f} {geometric_mean(r.bytes for r in rows):7.2f}")


def recorded() -> dict[str, Any]:
    figures = json.loads(Path(__file__).with_name("inductor_h100.json").read_text())
    return {name: entry["inductor"] for name, entry in figures["workloads"].items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="workloads to plan (default: all)")
    parser.add_argument("--steps", action="store_true", help="print each plan as well")
    given = parser.parse_args()
    names, inductor = given.names or list(WORKLOADS), recorded()
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(WORKLOADS)}")
    rows = []
    for name in names:
        report = report_of(WORKLOADS[name])
        if given.steps:
            print(f"{name}\n{report}\n", flush=True)
        rows.append(compare(name, report.to_dict(), inductor[name]))
    show(rows)


if __name__ == "__main__":
    main()
