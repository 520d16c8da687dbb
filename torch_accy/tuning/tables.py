"""Tuning tables: JSON files of recorded schedules. docs/tuning.md gives the format."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from torch_accy.errors import InvalidArtifact, warn_once
from torch_accy.lowering.alternatives import Key, Problem
from torch_accy.lowering.schedule import Schedule
from torch_accy.options import Options
from torch_accy.runtime.store import default_store, write_whole

VERSION = 1
SHIPPED = Path(__file__).parents[1] / "tables"

_ENTRY = {"kernel": str, "sizes": list, "card": str, "schedule": dict}
_SCHEDULE = dict.fromkeys(("threads", "rows", "columns", "stages"), int) | {
    "looped": bool,
    "depths": list,
}

Entries = dict[Key, tuple[Schedule, dict[str, Any]]]  # each also as it was written


@dataclass(frozen=True)
class Tables:
    paths: tuple[Path, ...]  # an earlier one wins, and the tuner writes to the first
    _unsaved: dict[Key, Schedule] = field(default_factory=dict)

    @staticmethod
    def of(options: Options) -> "Tables":
        """Reads them all, so that a malformed one is an error at once."""
        paths = [default_store().folder / "tuning.json", *sorted(SHIPPED.glob("*.json"))]
        if named := options.tuning_table or os.environ.get("TORCH_ACCY_TUNING_TABLE"):
            paths.insert(0, Path(named).expanduser().absolute())
            if not (options.autotune or paths[0].exists()):
                raise InvalidArtifact(f"the tuning table {paths[0]} does not exist")
        for path in paths:
            _entries(path)
        return Tables(tuple(paths))

    def recorded(self, problem: Problem) -> Schedule | None:
        for path in self.paths:
            if found := _entries(path).get(problem.key):
                if (reason := problem.refusal(found[0])) is None:
                    return found[0]
                warn_once(f"torch_accy ignores the schedule in {path} for {problem.key}: {reason}")
        return self._unsaved.get(problem.key)

    def advise(self, problem: Problem) -> Schedule:
        return self.recorded(problem) or problem.default

    def record(self, key: Key, schedule: Schedule, **notes: float) -> None:
        """Adds to what the file holds by now, which other processes may have written."""
        path = self.paths[0].resolve()
        entry = key._asdict() | {"schedule": dataclasses.asdict(schedule)} | notes
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(path.with_name(f".{path.name}.lock")):
                entries = _entries(path) | {key: (schedule, entry)}
                lines = ",\n".join(f"  {json.dumps(entries[key][1])}" for key in sorted(entries))
                text = f'{{"version": {VERSION}, "entries": [\n{lines}\n]}}\n'
                write_whole(path, text.encode(), mode=0o644)
        except OSError as failure:
            warn_once(f"torch_accy cannot record tuned schedules in {path}: {failure.strerror}")
            self._unsaved[key] = schedule


def _entries(path: Path) -> Entries:
    if not os.path.exists(path):  # noqa: PTH110 (a cache folder may be closed to this user)
        return {}
    status = path.stat()
    return _read(path, (status.st_ino, status.st_mtime_ns, status.st_size))


@functools.lru_cache(64)
def _read(path: Path, version_of_file: object) -> Entries:
    place = f"the tuning table {path}"
    try:
        table = _checked(json.loads(path.read_bytes()), {"version": int, "entries": list})
        if table["version"] != VERSION:
            raise ValueError(f"it has version {table['version']}, and this release reads {VERSION}")
        entries: Entries = {}
        for number, entry in enumerate(table["entries"], 1):
            place = f"entry {number} of the tuning table {path}, {json.dumps(entry)[:100]},"
            given = _checked(_checked(entry, _ENTRY)["schedule"], _SCHEDULE)
            given["depths"] = _integers(given["depths"])
            schedule = Schedule(**given)
            key = Key(entry["kernel"], _integers(entry["sizes"]), entry["card"])
            if key in entries:
                raise ValueError("an earlier entry has the same kernel, sizes and card")
            entries[key] = schedule, entry
    except (OSError, TypeError, ValueError) as fault:
        raise InvalidArtifact(f"{place} cannot be read: {fault}") from None
    return entries


def _checked(value: Any, types: Mapping[str, type]) -> dict[str, Any]:
    for name, kind in types.items():
        if not isinstance(value, dict) or type(value.get(name)) is not kind:
            raise ValueError(f"it needs {name!r}, of the type {kind.__name__}")
    return dict(value)


def _integers(values: list[Any]) -> tuple[int, ...]:
    if any(type(value) is not int for value in values):
        raise ValueError(f"{values} is no list of integers")
    return tuple(values)
