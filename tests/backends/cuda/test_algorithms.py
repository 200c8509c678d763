"""Every method, forward and backward, against the cells' equations written out in float64."""

import pytest

import recurra
from emulated import (
    TOLERANCE,
    Run,
    assert_matches_reference,
    assert_slopes_match_the_oracle,
    by_oracle,
    force_team,
    representable,
)
from emulator import Emulator
from gradients import assert_all_close, random_problem
from nets import SHIPPED
from recurra.backends.cuda.hardware import H100
from recurra.backends.cuda.plan import METHODS

MAIN = ("lstm", "gru", "gru-before", "rnn", "layernorm-lstm")
LENGTHS = [4, 0, 2, 3, 4, 1, 1, 2, 4, 3, 2]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def ragged(cell, precision="float32", hidden=21):
    """No size is a multiple of a tile."""
    spec = recurra.Spec(SHIPPED[cell], 7, hidden, direction="bidirectional", dtype="float64")
    return representable(random_problem(spec, 4, 11, lengths=LENGTHS, resets=True), precision)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("cell", MAIN)
def test_results_and_gradients_under_several_schedules(cell, method):
    problem = ragged(cell)
    first, *others = (Run(problem, method, emulator=Emulator(seed=k)).train() for k in range(3))
    assert_all_close(first[0], by_oracle(problem), TOLERANCE["float32"])
    assert_slopes_match_the_oracle(problem, first[1], 5 * TOLERANCE["float32"])
    for results, gradients in others:
        assert_all_close(results | gradients, first[0] | first[1], tolerance=0)


@pytest.mark.parametrize(
    ("cell", "method", "precision"),
    [
        *(("lstm", method, "float16") for method in METHODS),
        ("gru", "cluster", "bfloat16"),
        ("gru", "grid", "tf32"),
        *(slow("gru", method, "bfloat16") for method in ("stepwise", "block", "grid")),
        *(slow("gru", method, "tf32") for method in ("block", "cluster")),
        slow("gru-before", "cluster", "float16"),
    ],
)
def test_narrow_precisions(cell, method, precision):
    problem = ragged(cell, precision)
    results, _ = assert_matches_reference(Run(problem, method, precision))
    assert_all_close(results, by_oracle(problem), TOLERANCE[precision])


def test_float32_does_not_use_tf32_unless_asked():
    problem = ragged("gru")
    expected = by_oracle(problem)["y"]
    exact, rounded = (Run(problem, "grid", p).train()[0]["y"] for p in ("float32", "tf32"))
    assert abs(exact - expected).max() < 1e-6
    assert abs(rounded - expected).max() > 1e-5


@pytest.mark.parametrize(
    ("cell", "method"),
    [
        ("lstm-projected", "cluster"),
        ("lstm-peepholes", "block"),
        ("slstm", "grid"),
        ("mingru", "block"),
        ("indrnn", "stepwise"),
        slow("lstm-projected", "stepwise"),
        slow("layernorm-gru", "cluster"),
        slow("rnn-relu", "grid"),
    ],
)
def test_the_other_shipped_cells(cell, method):
    problem = ragged(cell)
    results, _ = assert_matches_reference(Run(problem, method))
    assert_all_close(results, by_oracle(problem), TOLERANCE["float32"])


@pytest.mark.parametrize(
    ("cell", "hidden", "precision", "method", "blocks", "threads", "rows"),
    [
        ("lstm", 32, "float16", "block", 1, 128, 1),
        ("gru", 45, "float32", "cluster", 4, 128, 2),
        ("layernorm-lstm", 77, "tf32", "grid", 5, 128, 4),
        slow("rnn", 9, "float16", "cluster", 4, 128, 64),  # two of the blocks have no unit
        slow("gru-before", 130, "bfloat16", "grid", 3, 256, 8),
        slow("layernorm-gru", 70, "float32", "cluster", 2, 128, 1),
    ],
)
def test_shapes_of_teams(monkeypatch, cell, hidden, precision, method, blocks, threads, rows):
    force_team(monkeypatch, method, blocks, threads, rows)
    assert_matches_reference(Run(ragged(cell, precision, hidden), method, precision))


@pytest.mark.parametrize(("hidden", "batch"), [(128, 3), slow(512, 5), slow(1024, 2)])
def test_the_plans_of_an_h100(hidden, batch):
    spec = recurra.Spec(SHIPPED["lstm"], 8, hidden, dtype="float64")
    problem = representable(random_problem(spec, 3, batch), "float16")
    run = Run(problem, "auto", "float16", Emulator(H100))
    assert_matches_reference(run)
    assert sum("persistent" in kernel.label for kernel, _ in run.emulator.launches) == 2


@pytest.mark.parametrize(("cell", "method"), [("gru", "stepwise"), slow("mingru", "block")])
def test_rows_wider_than_a_block(cell, method):
    spec = recurra.Spec(SHIPPED[cell], 3, 531, dtype="float64")
    assert_matches_reference(Run(random_problem(spec, 2, 3, lengths=[2, 0, 1]), method))
