"""Activations, clips, coupled gates, attention and the biases of single gates."""

import numpy as np
import pytest

import oracles
import recurra
from nets import assert_close, random_weights
from option_checks import SIZE, assert_backward_is_right, assert_forward_is_right, double_spec
from recurra.cells import AUGRU, GRU, LSTM, RNN, Activation, IndRNN

CHOSEN = [
    Activation("affine", 0.7, -0.2),
    Activation("leaky_relu", 0.3),
    Activation("thresholded_relu", 0.4),
    Activation("scaled_tanh", 1.7, 0.6),
    Activation("hard_sigmoid", 1 / 6, 0.4),
    Activation("elu", 0.5),
]
SINGLE = [
    *map(RNN, [*oracles.ACTIVATIONS, *CHOSEN]),
    RNN(gate_clip=0.8),
    IndRNN(CHOSEN[1]),
    LSTM(gate_activation="hard_sigmoid"),
    LSTM(candidate_activation="softsign"),
    LSTM(output_activation="elu"),
    LSTM(gate_clip=(-0.3, 0.9)),
    LSTM(read_cell_clip=(-0.2, 0.5)),
    LSTM(stored_cell_clip=(-np.inf, 0.3)),
    LSTM(proj_size=3, proj_clip=0.05),
    LSTM(coupling="forget_from_input", peepholes=True),
    LSTM(coupling="input_from_forget", forget_bias=0.5),
    LSTM(forget_bias=1),
    *(GRU(reset=r, biases=b) for r in ("after", "before") for b in ("gates", "candidate")),
    GRU(gate_clip=0.7),
    AUGRU(),
]
# Few cells with many options each, as every one is compiled for the CPU.
MIXED = [
    LSTM(
        peepholes=True,
        proj_size=3,
        gate_activation=CHOSEN[4],
        candidate_activation=CHOSEN[3],
        output_activation="softplus",
        gate_clip=(-1.0, 1.5),
        read_cell_clip=(-0.3, 0.6),
        stored_cell_clip=0.7,
        proj_clip=0.2,
        forget_bias=0.5,
    ),
    LSTM(coupling="forget_from_input", peepholes=True, candidate_activation=CHOSEN[2]),
    AUGRU(reset="before", biases="gates", candidate_activation="elu", gate_clip=0.9),
    GRU(biases="candidate", gate_activation="softsign", candidate_activation=CHOSEN[0]),
]
CASES = [(cell, "reference") for cell in SINGLE + MIXED] + [(cell, "cpu") for cell in MIXED]
CASES += [pytest.param(cell, "cpu", marks=pytest.mark.slow) for cell in SINGLE]


@pytest.mark.parametrize(("cell", "backend"), CASES, ids=repr)
def test_an_option_follows_its_equations(cell, backend):
    assert_forward_is_right(double_spec(cell), backend)
    assert_backward_is_right(double_spec(cell), backend)


@pytest.mark.parametrize("cell", MIXED, ids=repr)
def test_nan_is_not_clipped_away(cell, backend):
    spec, x = double_spec(cell), np.ones((3, 2, SIZE))
    x[1, 0, 0] = np.nan
    inputs = {name: np.zeros((3, 2, 1)) for name in cell.inputs} or None
    y, _ = recurra.Net(spec, random_weights(spec), backend=backend)(x, inputs=inputs)
    assert np.isnan(y).all(2).tolist() == [[False, False], [True, False], [True, False]]


def test_the_two_cell_clips_differ_in_the_state_that_they_hand_on():
    """With zero weights f is 1/2 and g is 0, so c' is half of the c that is read."""

    def step(**clip):
        spec = recurra.Spec(LSTM(**clip), 1, 1, dtype="float64")
        weights = {name: np.zeros(p.shape) for name, p in spec.parameters.items()}
        net = recurra.Net(spec, weights, backend="reference")
        return tuple(a.item() for a in net([[0.0]], ([[0.0]], [[8.0]]))[1])

    assert step(read_cell_clip=(1.5, 2)) == pytest.approx((np.tanh(1.5) / 2, 1))
    assert step(stored_cell_clip=(1.5, 2)) == pytest.approx((np.tanh(2) / 2, 2))
    assert step(gate_clip=0.1) == pytest.approx((np.tanh(4) / 2, 4))


def test_a_bias_holds_only_its_gates():
    for biases, size in {"all": 12, "gates": 8, "candidate": 4}.items():
        for mode, names in {"both": ["ih", "hh"], "recurrent": ["hh"], "none": []}.items():
            spec = recurra.Spec(GRU(reset="before", biases=biases), 3, 4, bias=mode)
            found = {n: p.shape for n, p in spec.parameters.items() if n.startswith("bias")}
            assert found == {f"bias_{name}_l0": (size,) for name in names}


def test_a_users_cell_can_call_an_activation():
    @recurra.cell()
    def own(p, x, h):
        return CHOSEN[3](p.linear("ih", x) + p.linear("hh", h))

    weights, x = random_weights(double_spec(own)), np.ones((3, 2, SIZE))
    result = recurra.Net(double_spec(own), weights, backend="reference")(x)
    assert_close(result, oracles.run(double_spec(RNN(CHOSEN[3])), weights, x))


def test_cells_with_the_same_maths_are_equal():
    assert RNN(Activation("elu", 1)) == RNN("elu") != RNN(Activation("elu", 2))
    assert Activation("hard_sigmoid", beta=0.4) == Activation("hard_sigmoid", 0.2, 0.4)
    assert LSTM(gate_clip=[-2, 2]) == LSTM(gate_clip=np.float32(2))
    assert LSTM(gate_clip=np.inf) == LSTM()
    assert GRU() != AUGRU()
    assert repr(LSTM(gate_clip=2, peepholes=True)) == "LSTM(peepholes=True, gate_clip=2.0)"


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: RNN("Tanh"), ValueError, "activation must be one of 'relu', .* got 'Tanh'"),
        (lambda: GRU(gate_activation=np.tanh), ValueError, "gate_activation must be one of"),
        (lambda: Activation("relu", 0.1), ValueError, "'relu' has no alpha"),
        (lambda: Activation("elu", 1, 2), ValueError, "'elu' has no beta"),
        (lambda: Activation("elu", np.nan), ValueError, "alpha must be finite"),
        (lambda: RNN(gate_clip=0), ValueError, "gate_clip must be above 0, or None"),
        (lambda: RNN(gate_clip=np.nan), ValueError, "gate_clip must be above 0"),
        (lambda: RNN(gate_clip=True), TypeError, "gate_clip must be a number, a pair"),
        (lambda: LSTM(read_cell_clip=(2, 1)), ValueError, "read_cell_clip must be a range"),
        (lambda: LSTM(stored_cell_clip=(0, np.nan)), ValueError, "must be a range"),
        (lambda: LSTM(proj_clip=1), ValueError, "proj_clip needs a proj_size"),
        (lambda: LSTM(coupling=True), ValueError, "coupling must be one of"),
        (lambda: LSTM(forget_bias="1"), TypeError, "forget_bias must be a number"),
        (lambda: LSTM(coupling="forget_from_input", forget_bias=1), ValueError, "no gate to act"),
        (lambda: AUGRU(biases="none"), ValueError, "biases must be one of"),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        make()
