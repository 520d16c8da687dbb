"""Runs tests for a limited time, and keeps a log from which a later run can go on.

This is also the pytest plugin that keeps the log. It writes a failure's report at once, because
pytest prints those last, and may be killed before.
"""

import os
import signal
import subprocess
import sys
import textwrap
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
MOST_PROCESSES = 12
_PASSED, _NOTHING_LEFT = 0, 5  # pytest's exit codes


def run_tests(arguments: Sequence[str], log: Path, seconds: float, *, parallel: bool) -> str:
    """Leaves out the tests that the log shows to have passed."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments]
    command += ["-p", __name__, f"--outcomes={log.resolve()}"]
    if parallel and find_spec("xdist"):
        command += ["-n", str(min(MOST_PROCESSES, len(os.sched_getaffinity(0))))]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return "passed" if process.wait(seconds) in (_PASSED, _NOTHING_LEFT) else "failed"
        except subprocess.TimeoutExpired:
            return "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def outcomes(log: Path) -> dict[str, str]:
    """The latest of each test: "passed", "skipped" or "failed"."""
    lines = log.read_text().split("\n") if log.exists() else []
    pairs = (line.partition(" ") for line in lines if line[:1].isalpha())
    return {test: outcome for outcome, _, test in pairs}


class _Log:
    def __init__(self, path: Path) -> None:
        self._path = path

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            why = textwrap.indent(f"{report.longreprtext}\n", "    ") if report.failed else ""
            with self._path.open("a") as file:
                file.write(f"{report.outcome} {report.nodeid}\n{why}")


def pytest_addoption(parser: Any) -> None:
    """The value stays a string, because older xdist sends every option to its processes."""
    parser.addoption("--outcomes", help="a log of tests, to add to and to go on from")


def pytest_configure(config: Any) -> None:
    """Under xdist the first process hears of every test, so it alone writes."""
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Log(Path(config.getoption("outcomes"))))


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    """Those that failed before come first."""
    known = outcomes(Path(config.getoption("outcomes")))
    done = {test for test, outcome in known.items() if outcome != "failed"}
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in done])
    left = (item for item in items if item.nodeid not in done)
    items[:] = sorted(left, key=lambda item: item.nodeid not in known)
