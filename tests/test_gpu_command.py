"""Rehearses `python -m benchmarks.gpu`, so that its code does not first run on a card."""

import json
import math
import os
import signal

import pytest
import torch

from benchmarks.gpu.__main__ import RESULTS, main, parse
from benchmarks.gpu.measure import CONTENDERS, Measurement, relative_error
from benchmarks.gpu.results import NO_MEASUREMENT, Missing, Results
from benchmarks.gpu.timing import Timing
from benchmarks.gpu.worker import Worker


def rehearse(folder, *arguments):
    status = main(["--rehearse", "--out", str(folder), *arguments])
    (figures,), (table,) = folder.glob("*.json"), folder.glob("*.md")
    return status, json.loads(figures.read_text()), table.read_text()


def test_a_rehearsal_checks_and_times_every_contender(tmp_path):
    status, figures, table = rehearse(tmp_path, "softmax_1024", "dropout_residual_layer_norm")
    assert status == 0, figures
    assert figures["tests"] == "passed"
    assert figures["device"] == NO_MEASUREMENT
    assert NO_MEASUREMENT in table
    assert table.count("| matches |") == 2
    for row in figures["workloads"].values():
        assert [name for name, found in row.items() if "timing" in found] == list(CONTENDERS)


@pytest.mark.sweep
def test_a_rehearsal_of_every_kernel_workload(tmp_path):
    status, figures, table = rehearse(
        tmp_path, "--no-tests", "--only", "kernel", "--seconds", "3600"
    )
    assert status == 0, table
    assert len(figures["workloads"]) == 18


def test_when_time_is_spent_it_writes_what_it_has_and_fails(tmp_path):
    status, figures, _ = rehearse(tmp_path, "--no-tests", "--seconds", "0", "rope")
    assert status == 1
    assert figures["workloads"]["rope"]["accy"]["status"] == "out of time"


def test_without_a_gpu_it_says_so_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main([]) == 1
    assert "No GPU" in capsys.readouterr().err


def test_a_rehearsal_never_writes_to_the_results_folder(capsys):
    assert parse(["--rehearse"]).out is None
    with pytest.raises(SystemExit):
        parse(["--rehearse", "--out", str(RESULTS / "cpu")])
    assert "no measurement" in capsys.readouterr().err


def test_models_take_turns_with_the_kernel_workloads():
    names, models = parse([]).names, parse(["--only", "model"]).names
    assert len(set(names)) == 24
    assert names[3::4] == models


def test_the_error_is_that_of_the_worst_tensor():
    big, small = torch.full((4,), 100.0), torch.ones(2)
    assert relative_error([big, small * 1.5], [big, small]) == pytest.approx(0.5)
    assert relative_error([big, small * math.nan], [big, small]) == math.inf
    assert relative_error([big], [big, small]) == math.inf


@pytest.mark.parametrize(
    ("ours", "inductors", "passes"),
    [(0.01, 0, True), (0.05, 0, False), (0.05, 0.04, True), (math.inf, math.inf, False)],
)
def test_a_wrong_answer_fails_the_run(ours, inductors, passes):
    row = dict.fromkeys(CONTENDERS, Missing("out of time"))
    row["accy"], row["inductor"] = (
        Measurement(Timing(1, 1, 1), 1, e, 0.02) for e in (ours, inductors)
    )
    results = Results("card", {}, workloads={"rope": row})
    assert results.passed == passes
    assert ("WRONG" in results.markdown()) != passes


def test_the_worker_outlives_a_failure_a_crash_and_a_hang():
    worker = Worker()
    try:
        with pytest.raises(ChildProcessError, match="ValueError"):
            worker.call(600, int, "one")
        with pytest.raises(ChildProcessError, match="ended"):
            worker.call(600, os._exit, 3)
        with pytest.raises(TimeoutError):
            worker.call(0, signal.pause)
        assert worker.call(600, int, "1") == 1
    finally:
        worker.stop()
