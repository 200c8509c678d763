"""Random mixtures of all the options."""

import random

import pytest

import oracles
from option_checks import assert_backward_is_right, assert_forward_is_right, double_spec
from recurra.cells import AUGRU, GRU, LSTM, RNN

# Bounded, as finite differences cannot follow a stack that blows up.
GATES = ["sigmoid", "hard_sigmoid", "softsign"]
CLIPS = [None, 0.8, (-0.4, 1.1)]


def random_cell(pick, kind, proj_size):
    clip, activation = pick(CLIPS), pick(list(oracles.ACTIVATIONS))
    if kind is RNN:
        return RNN(activation, gate_clip=clip)
    shared = {"gate_activation": pick(GATES), "candidate_activation": activation, "gate_clip": clip}
    if kind is not LSTM:
        return kind(
            reset=pick(["after", "before"]), biases=pick(["all", "gates", "candidate"]), **shared
        )
    coupling = pick(["none", "forget_from_input", "input_from_forget"])
    return LSTM(
        peepholes=pick([False, True]),
        proj_size=proj_size,
        proj_clip=pick(CLIPS) if proj_size else None,
        read_cell_clip=pick(CLIPS),
        stored_cell_clip=pick(CLIPS),
        coupling=coupling,
        forget_bias=pick([0, 1]) * (coupling != "forget_from_input"),
        **shared,
    )


def random_spec(seed):
    pick = random.Random(seed).choice
    kind, proj_size = pick([RNN, LSTM, GRU, AUGRU]), pick([0, 3])
    options = {
        "direction": pick(["forward", "reverse", "bidirectional", "bidirectional"]),
        "bias": pick(["both", "input", "recurrent", "none"]),
        "input_mode": pick(["linear", "skip"]),
        "fill": pick([0, -3]),
        "output_len": pick([None, 1, 3]),
        "dropout": pick([0, 0, 0.3]),
    }
    if options["direction"] == "bidirectional":
        options["merge"], options["merge_at"] = pick(["concat", "sum"]), pick(["each_layer", "end"])
        options["reverse_cell"] = pick([None, random_cell(pick, kind, proj_size)])
    return double_spec(random_cell(pick, kind, proj_size), pick([1, 2, 3]), **options)


@pytest.mark.parametrize(
    ("seed", "backend"),
    [
        *((seed, "reference") for seed in range(2, 8)),
        *(pytest.param(seed, "cpu", marks=pytest.mark.slow) for seed in range(6)),
    ],
)
def test_a_random_spec_follows_its_equations(seed, backend):
    assert_forward_is_right(random_spec(seed), backend)
    assert_backward_is_right(random_spec(seed), backend, recompute=True)
