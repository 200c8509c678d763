"""`make gpu-check`, as far as it can be tried with no GPU."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import mishaps
from recurra.backends.cuda.plan import METHODS
from recurra.backends.dispatch import record
from recurra.torch.execution.gpu import TensorDevice
from tools.gpu_check import accuracy, race, report, workers
from tools.gpu_check.__main__ import PARTS
from tools.gpu_check.machine import Machine
from tools.gpu_check.results import FAILED, LOST, NO_FIT, NOT_RUN, PASSED, WON, Case, Outcome, Row

ROOT = Path(__file__).parents[3]
PATH = os.pathsep.join(
    str(ROOT / name) for name in (".", "src", "tests/support", "tests/backends/cuda")
)


def gpu_check(*arguments, **environment):
    command = [sys.executable, "-m", "tools.gpu_check", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": PATH} | environment
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def rows(changes=()):
    """A whole run in which all went well, but for the cases whose labels hold the given words."""
    result = []
    for part, (module, _) in PARTS.items():
        for case in module.cases(small=False):
            usual = Outcome(WON, "", (3.0, 2.0)) if part == "race" else Outcome(PASSED)
            changed = (new for words, new in dict(changes).items() if words in case.label)
            result.append(Row(part, case, next(changed, usual)))
    return result


def test_the_entry_of_a_clean_run_lets_auto_take_the_kernels(monkeypatch):
    loss = {"GRU float16 hidden 512 batch 64": Outcome(LOST, "", (1.5, 0.5))}
    entry = report.record_entry(
        [r for r in rows(loss) if r.outcome.status != LOST or r.part == "race"]
    )
    monkeypatch.setattr(record, "adopted", lambda: {"G": entry})
    call = record.Race("GRU", "float16", True, False, 1, 200, 300, 8)
    assert not record.unproven("G", "tf32", METHODS) and not record.not_faster("G", call)
    assert "0.50 times" in record.not_faster("G", call._replace(batch=32))
    assert not record.not_faster("G", call._replace(batch=32, gradients=False))


@pytest.mark.parametrize(
    ("words", "status", "float16", "float32"),
    [
        ("grid RNN float16", FAILED, METHODS[:3], METHODS),
        ("grid RNN float16", NOT_RUN, METHODS[:3], METHODS),
        ("grid RNN float16", NO_FIT, METHODS, METHODS),
        ("stepwise ", NO_FIT, METHODS[1:], METHODS[1:]),
        ("grid racecheck", NOT_RUN, METHODS[:3], METHODS[:3]),
        ("grid replays", FAILED, METHODS[:3], METHODS[:3]),
        ("shim", FAILED, (), ()),
        ("ragged LSTM float16", FAILED, (), METHODS),
        ("ragged LSTM float16", NOT_RUN, METHODS, METHODS),
    ],
)
def test_only_what_was_shown_is_recorded_as_passed(words, status, float16, float32):
    passed = report.record_entry(rows({words: Outcome(status)}))["passed"]
    assert (passed["float16"], passed["float32"]) == (list(float16), list(float32))


def test_the_table_has_every_case_and_counts_the_losses():
    every = rows({"3-layer": Outcome(LOST, "a | b\nc", (0.5, 0.25))})
    lines = report.table(every).splitlines()
    assert [line.count("|") for line in lines[: len(every) + 3]] == [5] * (len(every) + 2) + [0]
    assert "16 LOST" in lines[-3] and "worst 0.25x (goal 1.5x)" in lines[-2]
    assert len({(row.part, row.case.label) for row in every}) == len(every)


def test_the_races_span_the_sizes_and_kinds():
    races = [case.arguments[0] for case in race.cases(small=False)]
    hiddens, batches = {each.hidden for each in races}, {each.batch for each in races}
    assert (min(hiddens), max(hiddens), min(batches), max(batches)) == (64, 1024, 1, 64)
    assert {each.dtype for each in races} == set(accuracy.TOLERANCES)
    assert any(each.ragged for each in races) and any(each.layers > 1 for each in races)


@pytest.mark.slow
def test_one_failure_hides_no_other_case():
    names = "raises", "dies", "holds"
    cases = [Case(name, getattr(mishaps, name)) for name in names]
    assert workers.run(cases, True, 1, time.monotonic() + 600, patience=300) == [
        Outcome(FAILED, "ValueError: a | b\nc"),
        Outcome(FAILED, "the process died with code 3"),
        Outcome(PASSED),
    ]
    hanging = [Case("hangs", mishaps.hangs)] * 2
    assert (
        workers.run(hanging, True, 1, time.monotonic() + 600, patience=0.1)
        == [Outcome(FAILED, "hung for 0 s")] * 2
    )
    late = workers.run(hanging, True, 1, time.monotonic() + 0.1, patience=300)
    assert [outcome.status for outcome in late] == [NOT_RUN] * 2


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
    assert not (tmp_path / "record.json").exists()


@pytest.fixture
def machine(monkeypatch, tmp_path):
    stand_in = tmp_path / "compute-sanitizer"  # drops its five options, and runs the program
    stand_in.write_text('#!/bin/sh\nshift 5\n"$@" && echo "===== ERROR SUMMARY: 0 errors"\n')
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", PATH)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # puts it back afterwards
    machine = Machine(emulated=True)
    with machine.patches:
        yield machine


@pytest.mark.slow
@pytest.mark.parametrize("part", ["accuracy", "streams", "sanitizer", "race"])
def test_a_rehearsal_of_the_other_parts(part, machine):
    for case in PARTS[part][0].cases(small=True):
        if part == "race":
            race.compiled(machine, *case.arguments)
        outcome = case.check(machine, *case.arguments)
        assert outcome.status in ((WON, LOST) if part == "race" else (PASSED,)), case.label


@pytest.mark.slow
def test_a_wrong_product_fails_the_check(machine, monkeypatch):
    multiply = TensorDevice.multiply
    monkeypatch.setattr(TensorDevice, "multiply", lambda *call: multiply(*call[:4], True))
    case = accuracy.cases(small=True)[1]
    assert case.check(machine, *case.arguments).status == FAILED
