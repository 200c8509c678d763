"""`recurra gpu-check` and `make gpu-check`, as far as they can be tried with no GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import mishaps
from recurra.backends.cuda.cublas import Cublas
from recurra.backends.dispatch import gpu, record
from recurra.cli import app
from recurra.cli.gpu_check import accuracy, race, report, run, workers
from recurra.cli.gpu_check.results import (
    FAILED,
    LOST,
    NO_FIT,
    NOT_RUN,
    PASSED,
    WON,
    Case,
    Outcome,
    Row,
)
from tools.gpu_check import rehearsal
from tools.gpu_check.__main__ import PARTS
from tools.gpu_check.rehearsal import EmulatedMachine

ALL = set(accuracy.TOLERANCES)
ROOT = Path(__file__).parents[3]
PATH = os.pathsep.join(
    str(ROOT / name) for name in (".", "src", "tests/support", "tests/backends/cuda")
)


def gpu_check(*arguments, **environment):
    command = [sys.executable, "-m", "tools.gpu_check", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": PATH} | environment
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def rows(changes=(), parts=PARTS, full=True):
    """A whole run in which all went well, but for the cases whose labels hold the given words."""
    result = []
    for case in run.chosen([module.cases(full) for module in parts.values()], ""):
        usual = Outcome(WON, "", (3.0, 2.0)) if case.part == "race" else Outcome(PASSED)
        changed = (new for words, new in dict(changes).items() if words in case.label)
        result.append(Row(case, next(changed, usual)))
    return result


def test_the_record_of_a_clean_run_lets_auto_take_the_kernels():
    loss = {"GRU float16 hidden 64 batch 64": Outcome(LOST, "", (1.5, 0.5))}
    passed = report.updated({}, rows(loss, run.PARTS, full=False), whole=True)
    call, races = record.Race("GRU", "float16", True, False, 1, 200, 300, 8), passed["float16"]
    assert set(passed) == ALL and not record.not_faster(races, call)
    assert not record.not_faster(races, call._replace(ragged=True, layers=2))
    assert not record.not_faster(races, call._replace(cell=record.OTHER_CELLS))
    assert "0.50 times" in record.not_faster(races, call._replace(hidden=128))
    assert not record.not_faster(races, call._replace(hidden=128, gradients=False))


@pytest.mark.parametrize(
    ("words", "status", "added", "kept"),
    [
        ("grid RNN float16", FAILED, ALL - {"float16"}, ALL - {"float16"}),
        ("grid RNN float16", NOT_RUN, ALL - {"float16"}, ALL),
        ("cluster ", NO_FIT, ALL, ALL),
        (" float16 ", NO_FIT, ALL - {"float16"}, ALL),
        ("grid racecheck", NOT_RUN, ALL, ALL),
        ("grid racecheck", FAILED, set(), set()),
        ("grid replays", NOT_RUN, set(), ALL),
        ("shim", FAILED, set(), set()),
        ("ragged LSTM tf32", FAILED, ALL - {"tf32"}, ALL - {"tf32"}),
        ("ragged LSTM tf32", NOT_RUN, ALL - {"tf32"}, ALL),
    ],
)
def test_only_what_was_shown_is_recorded_and_only_a_failure_is_struck(words, status, added, kept):
    found, earlier = rows({words: Outcome(status)}), dict.fromkeys(ALL, ())
    assert set(report.updated({}, found, whole=True)) == added
    assert set(report.updated(earlier, found, whole=True)) == kept
    assert report.updated(earlier, found, whole=False) == dict.fromkeys(kept, ())


def test_the_table_has_every_case_and_counts_the_losses():
    every = rows({"3-layer": Outcome(LOST, "a | b\nc", (0.5, 0.25))})
    lines = report.table(every).splitlines()
    assert [line.count("|") for line in lines[: len(every) + 3]] == [5] * (len(every) + 2) + [0]
    assert "144 LOST" in lines[-4] and "worst 0.25x (goal 1.5x)" in lines[-2]
    assert len({(row.case.part, row.case.label) for row in every}) == len(every)


def test_the_races_span_the_sizes_and_kinds():
    races = [case.arguments[0] for case in race.cases(full=True)]
    hiddens, batches = {each.hidden for each in races}, {each.batch for each in races}
    assert (min(hiddens), max(hiddens), min(batches), max(batches)) == (64, 1024, 1, 64)
    assert {each.dtype for each in races} == set(accuracy.TOLERANCES)
    assert any(each.ragged for each in races) and any(each.layers > 1 for each in races)


def in_workers(cases, seconds, patience):
    with workers.Workers(EmulatedMachine, 1, time.monotonic() + seconds, patience) as pool:
        return pool.run(cases)


@pytest.mark.slow
def test_one_failure_hides_no_other_case():
    cases = [Case("", name, getattr(mishaps, name)) for name in ("raises", "dies", "holds")]
    assert in_workers(cases, 600, patience=300) == [
        Outcome(FAILED, "ValueError: a | b\nc"),
        Outcome(FAILED, "the process died with code 3"),
        Outcome(PASSED),
    ]
    hanging = [Case("", "hangs", mishaps.hangs)] * 2
    assert in_workers(hanging, 600, patience=0.1) == [Outcome(FAILED, "hung for 0 s")] * 2
    assert [outcome.status for outcome in in_workers(hanging, 0.1, patience=300)] == [NOT_RUN] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "error: gpu-check cannot use a GPU: none here"),
        (["--only", "zebra"], "error: no case has 'zebra' in its name"),
        (["--minutes", "nan"], "--minutes"),
        (["--processes", "0"], "Invalid value"),
    ],
)
def test_the_command_refuses_plainly(arguments, message, monkeypatch):
    monkeypatch.setattr(gpu, "missing", lambda: "none here")
    done = CliRunner().invoke(app, ["gpu-check", *arguments])
    assert done.exit_code and message in done.output


@pytest.mark.slow
def test_the_command_leaves_a_record_that_auto_follows(machine, monkeypatch, tmp_path):
    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys.modules[run.Machine.__module__], "Machine", EmulatedMachine)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 0)
    for name, part in run.PARTS.items():
        cases = [case for case in rehearsal.CASES[name] if case.precision == "float32"]
        monkeypatch.setattr(part, "cases", lambda full, cases=cases: cases)
    done = CliRunner().invoke(app, ["gpu-check", "--processes", "1", "--minutes", "10"])
    assert done.exit_code == 0 and "| race | ragged GRU float32" in done.output, done.output
    assert f"where they won, in float32. See {gpu.record_path(0)}" in done.output
    assert [each.cell for each in record.read(gpu.record_path(0))["float32"]] == [
        *["GRU"] * 2,
        *[record.OTHER_CELLS] * 2,
    ]
    assert "passed in float32" in " ".join(CliRunner().invoke(app, ["info"]).output.split())


@pytest.mark.slow
def test_with_no_gpu_it_says_so():
    done = gpu_check(CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2 and "cannot use a GPU" in done.stderr


@pytest.mark.slow
def test_one_part_alone_on_the_emulator(tmp_path):
    done = gpu_check("shims", "--emulate", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "report.md").read_text()
    assert text.strip() == done.stdout.strip() and "on the emulator" in text
    assert "| shims | mma float16 | passed |" in text


@pytest.fixture
def machine(monkeypatch, tmp_path):
    stand_in = tmp_path / "compute-sanitizer"  # drops its five options, and runs the program
    stand_in.write_text('#!/bin/sh\nshift 5\n"$@" && echo "===== ERROR SUMMARY: 0 errors"\n')
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", PATH)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # puts it back afterwards
    machine = EmulatedMachine()
    with machine.patches:
        yield machine


@pytest.mark.slow
@pytest.mark.parametrize("part", ["accuracy", "streams", "sanitizer", "race"])
def test_a_rehearsal_of_the_other_parts(part, machine):
    for case in rehearsal.CASES[part]:
        if part == "race":
            race.compiled(machine, *case.arguments)
        outcome = workers.attempt(machine, case)
        assert outcome.status in ((WON, LOST) if part == "race" else (PASSED,)), case.label


@pytest.mark.slow
def test_a_wrong_product_fails_the_check(machine, monkeypatch):
    multiply = Cublas.multiply
    monkeypatch.setattr(Cublas, "multiply", lambda *call: multiply(*call[:5], True))
    case = rehearsal.CASES["accuracy"][1]
    assert case.check(machine, *case.arguments).status == FAILED
