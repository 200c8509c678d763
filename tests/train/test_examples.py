"""The examples, run as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *map(str, arguments)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # other tests have the other cores
    return subprocess.check_output(command, env=environment, encoding="utf-8")


def numbers(pattern, text):
    return [float(number) for number in re.findall(pattern.format(r"(-?[\d.]+)"), text)]


def test_the_character_model_learns_and_samples():
    output = run("char_model.py", "--updates", 80, "--characters", 100)
    losses = numbers(r"update +\d+ +loss {}", output)
    assert losses[0] > 4 and losses[-1] < 2.6
    assert len(output.split('The "for" statement ', 1)[1]) == 100 + 1


@pytest.mark.slow
def test_both_forecasters_beat_the_last_value(tmp_path):
    output = run("forecaster.py", "--updates", 150, "--plot", tmp_path / "plot.png")
    stock, accelerated, last_value = numbers("off by {} ppm", output)
    assert accelerated == pytest.approx(stock, abs=0.05) and accelerated < last_value / 2
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_own_cell_learns_to_add():
    output = run("own_cell.py")
    losses = numbers("loss {}", output)
    assert losses[-1] < losses[0] / 20
    assert numbers("says {}", output) == pytest.approx(numbers("up to {}", output), abs=0.2)


@pytest.mark.slow
def test_the_policy_learns_and_streams():
    rewards = numbers("reward {}", run("policy.py"))
    assert rewards[0] < 0.5 and rewards[-1] > 0.95


@pytest.mark.slow
def test_the_delta_rule_learns_and_samples():
    output = run("delta_rule.py", "--updates", 80)
    losses = numbers(r"update +\d+ +loss {}", output)
    assert losses[0] > 4 and losses[-1] < 2.3
    assert len(output.split('The "for" statement ', 1)[1]) == 400 + 1


@pytest.mark.slow
def test_the_kalman_filter_finds_the_rise_of_carbon_dioxide():
    output = run("kalman_filter.py")
    errors = numbers("off by {} ppm", output)
    assert errors[-1] < 0.45 < errors[0]
    assert 1 < numbers("rises by {} ppm", output)[0] < 2.5
