"""What a run has found so far, as JSON and as a Markdown table."""

from __future__ import annotations

import dataclasses
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.gpu.measure import CONTENDERS, Measurement

NO_MEASUREMENT = "REHEARSAL on small CPU tensors: no figure here is a measurement"
NEVER_A_MATCH = 0.5  # relative error


@dataclass(frozen=True)
class Missing:
    status: str  # "failed" or "out of time"
    detail: str = ""


@dataclass
class Results:
    device: str
    versions: dict[str, str]
    tests: str = "not run"  # or "passed", "failed", "out of time"
    workloads: dict[str, dict[str, Measurement | Missing]] = field(default_factory=dict)

    def verdict(self, name: str) -> str:
        """Where low precision takes Inductor past the tolerance, accy may be twice as far off."""
        ours, inductor = (self.workloads[name][c] for c in ("accy", "inductor"))
        if isinstance(ours, Missing):
            return ours.status
        theirs = inductor.error if isinstance(inductor, Measurement) else 0
        allowed = max(ours.tolerance, min(2 * theirs, NEVER_A_MATCH))
        return "matches" if ours.error < allowed else "WRONG"

    @property
    def passed(self) -> bool:
        all_match = all(self.verdict(name) == "matches" for name in self.workloads)
        return all_match and self.tests in ("passed", "not run")

    def markdown(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        columns = ["workload", *CONTENDERS, "Inductor / accy", "error", "against eager"]
        rows = [columns, ["---", *["--:"] * (len(columns) - 2), "---"]]
        rows += map(self._row, self.workloads)
        return "\n".join(
            [
                f"# {self.device}\n",
                f"{versions}. Kernel tests: {self.tests}.\n",
                "Microseconds for one step from a cold L2 cache: median (first to third quartile).",
                "Kernel workloads leave out the host's time to launch; models include it.",
                "`copy` moves as many bytes as the workload's inputs and results hold.",
                "`error` is accy's relative root-mean-square error on its worst tensor.\n",
                *(f"| {' | '.join(row)} |" for row in rows),
            ]
        )

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        stem = file_stem(self.device)
        (folder / f"{stem}.json").write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")
        (folder / f"{stem}.md").write_text(self.markdown() + "\n")

    def _row(self, name: str) -> list[str]:
        found = self.workloads[name]
        ours, inductor = found["accy"], found["inductor"]
        ratio = error = "-"
        if isinstance(ours, Measurement):
            error = f"{ours.error:.1e}"
            if isinstance(inductor, Measurement):
                ratio = f"{inductor.timing.median / ours.timing.median:.2f}"
        return [name, *(cell(found[c]) for c in CONTENDERS), ratio, error, self.verdict(name)]


def file_stem(device: str) -> str:
    return "-".join(re.findall(r"[a-z0-9]+", device.lower())[:6])


def cell(found: Measurement | Missing) -> str:
    if isinstance(found, Missing):
        return found.status
    return f"{found.timing.median:.1f} ({found.timing.low:.1f} to {found.timing.high:.1f})"
