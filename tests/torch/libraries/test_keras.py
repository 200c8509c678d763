"""Accelerated Keras layers against the same layers on Keras's own loop."""

import copy
import functools
import logging
import pickle

import numpy as np
import pytest
import torch

from processes import run_python
from recurra.backends.interface import CannotRun
from recurra.torch import accelerate, explain, restore

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:__array__ implementation"),  # in Keras
    pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask"),  # stock too
]

ROWS, STEPS, WIDTH, UNITS = 6, 7, 3, 5
KINDS = [("LSTM", {}), ("GRU", {}), ("GRU", {"reset_after": False}), ("SimpleRNN", {})]
each_kind = pytest.mark.parametrize(("name", "options"), KINDS, ids=str)
# Whole, right-padded, left-padded, with holes, with one step, and empty.
MASK = torch.tensor(
    [
        [int(flag) for flag in row]
        for row in ["1111111", "1111000", "0001111", "0110101", "0001000", "0000000"]
    ]
).bool()


def twins(make, *args, **kwargs):
    """A layer and an accelerated one, with the same random weights and the same seeds."""
    stock, ours = make(), accelerate(make())
    for layer in stock, ours:
        layer(*args, **kwargs)
    generator = np.random.default_rng(0)
    weights = [generator.uniform(-0.5, 0.5, w.shape) for w in stock.get_weights()]
    for layer in stock, ours:
        layer.set_weights(weights)
    return stock, ours


def results(layer, x, initial_state=None, **kwargs):
    """The outputs, then the gradients of the input, the initial states and the weights."""
    y = layer(x, initial_state=initial_state, **kwargs) if initial_state else layer(x, **kwargs)
    outputs = list(y) if isinstance(y, list | tuple) else [y]
    total = sum((o.float() * torch.arange(o.numel()).cos().view(o.shape)).sum() for o in outputs)
    sources = [x, *(initial_state or []), *(w.value for w in layer.trainable_weights)]
    return [*outputs, *torch.autograd.grad(total, sources)]


def random(*shape):
    return torch.randn(*shape, requires_grad=True)


def check(make, calls=1, scale=1, tolerance=2e-5, **kwargs):
    x = scale * random(ROWS, STEPS, WIDTH)
    stock, ours = twins(make, x, **kwargs)
    for _ in range(2):
        for got, expected in zip(
            results(ours, x, **kwargs), results(stock, x, **kwargs), strict=True
        ):
            margin = tolerance * max(1, expected.abs().max().item())
            torch.testing.assert_close(got, expected, rtol=0, atol=margin)
    assert [call.backend for call in explain(ours, x, **kwargs)] == ["cpu"] * calls
    assert not explain(stock, x, **kwargs)


@each_kind
@pytest.mark.parametrize("use_bias", [True, False])
def test_sequences_and_states(keras, name, options, use_bias):
    options = options | {"return_sequences": True, "return_state": True, "use_bias": use_bias}
    states = [random(ROWS, UNITS) for _ in range(2 if name == "LSTM" else 1)]
    check(lambda: getattr(keras.layers, name)(UNITS, **options), initial_state=states)


@pytest.mark.parametrize(
    "activation",
    "linear relu relu6 leaky_relu elu celu selu swish mish softplus softsign exponential "  # noqa: SIM905
    "log_sigmoid sigmoid hard_sigmoid hard_silu hard_tanh".split(),
)
def test_activations(keras, activation):
    scale = 1 if activation == "exponential" else 8  # which reaches the corners
    first = torch.arange(STEPS).expand(ROWS, -1) < 2
    check(lambda: keras.layers.SimpleRNN(UNITS, activation), scale=scale, mask=first)


@pytest.mark.parametrize(("name", "options"), KINDS[:3], ids=str)
def test_gate_activations(keras, name, options):
    check(lambda: getattr(keras.layers, name)(UNITS, "elu", "hard_sigmoid", **options), scale=4)


@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "masked"])
@pytest.mark.parametrize("return_sequences", [True, False])
@pytest.mark.parametrize("go_backwards", [True, False])
@pytest.mark.parametrize("zeros", [True, False])
def test_masks_and_directions(keras, name, mask, return_sequences, go_backwards, zeros):
    options = {"return_sequences": return_sequences, "go_backwards": go_backwards}
    options |= {"return_state": True, "zero_output_for_mask": zeros}
    states = [random(ROWS, UNITS) for _ in range(2 if name == "LSTM" else 1)]
    check(lambda: getattr(keras.layers, name)(UNITS, **options), mask=mask, initial_state=states)


@each_kind
@pytest.mark.parametrize("mask", [None, MASK], ids=["whole", "masked"])
@pytest.mark.parametrize("return_sequences", [True, False])
def test_bidirectional(keras, name, options, mask, return_sequences):
    options = options | {"return_sequences": return_sequences}
    kind = getattr(keras.layers, name)
    check(lambda: keras.layers.Bidirectional(kind(UNITS, **options)), calls=2, mask=mask)


@each_kind
def test_stateful(keras, name, options):
    def make():
        layer = getattr(keras.layers, name)(UNITS, stateful=True, **options)
        layer.build((ROWS, STEPS, WIDTH))
        layer.set_weights([np.full(w.shape, 0.1) for w in layer.weights])
        return layer

    check(make)


@each_kind
@pytest.mark.parametrize(
    ("dropout", "recurrent", "training"),
    [(0.3, 0, True), (0, 0.3, True), (0.3, 0.4, True), (0.3, 0.4, False)],
)
def test_dropout_has_the_same_masks(keras, name, options, dropout, recurrent, training):
    options = options | {"dropout": dropout, "recurrent_dropout": recurrent, "seed": 1}
    check(lambda: getattr(keras.layers, name)(UNITS, **options), training=training, mask=MASK)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("mixed_float16", 2**-7), ("mixed_bfloat16", 2**-4)]
)
def test_mixed_precision(keras, dtype, tolerance):
    """Keras rounds at every operation and Recurra once, so they differ by some roundings."""
    options = {"return_sequences": True, "dtype": dtype, "dropout": 0.2, "seed": 1}
    check(lambda: keras.layers.GRU(UNITS, **options), tolerance=tolerance, training=True)


def test_a_cell_in_a_plain_rnn_and_a_subclass(keras):
    class Doubled(keras.layers.LSTM):
        def call(self, sequences, initial_state=None):
            return 2 * super().call(sequences, initial_state)

    check(lambda: keras.layers.RNN(keras.layers.GRUCell(UNITS), unroll=True))
    check(lambda: Doubled(UNITS))


def nested(keras):
    class Blocks(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [{"rnn": keras.layers.GRU(UNITS, return_sequences=True)}]

        def call(self, x):
            return self.blocks[0]["rnn"](x)

    x = keras.Input((STEPS, WIDTH))
    y = keras.Sequential([keras.layers.Masking(), keras.layers.LSTM(UNITS)])(Blocks()(x))
    return keras.Model(x, y)


def test_nested_models_and_back(keras):
    check(lambda: nested(keras), calls=2)
    model, x = accelerate(nested(keras)), random(ROWS, STEPS, WIDTH)
    assert model(keras.Input((STEPS, WIDTH))).shape == (None, UNITS)
    assert len(explain(accelerate(torch.nn.Sequential(nested(keras))), x)) == 2
    assert not explain(restore(model), x)


def test_a_forced_choice(keras):
    layer, x = accelerate(keras.layers.LSTM(UNITS), backend="vendor"), random(ROWS, STEPS, WIDTH)
    assert explain(accelerate(layer), x)[0].backend == "vendor"
    with pytest.raises(CannotRun):
        accelerate(layer, algorithm="standard")(x)
    assert explain(accelerate(layer, backend="cpu"), x)[0].algorithm == "standard"


def test_what_is_left_gets_its_reason(keras, caplog):
    class Own(keras.layers.GRU):
        def inner_loop(self, *args, **kwargs):
            return super().inner_loop(*args, **kwargs)

    def tanh(x):
        return 2 * x

    layers = keras.layers
    for layer, reason in [
        (layers.LSTM(UNITS, "gelu"), "its activation gelu is none of"),
        (layers.LSTM(UNITS, tanh), "its activation tanh is none of Keras's own"),
        (layers.GRU(UNITS, use_cudnn=True), "it has use_cudnn=True"),
        (layers.ConvLSTM1D(UNITS, 1), "its ConvLSTMCell is none of"),
        (Own(UNITS), "it has its own inner_loop"),
    ]:
        caplog.clear()
        assert "inner_loop" not in vars(accelerate(layer))
        assert reason in caplog.text


def test_an_option_that_changes_later(keras, caplog):
    x = random(ROWS, STEPS, WIDTH)
    stock, ours = twins(lambda: keras.layers.GRU(UNITS), x)
    stock.cell.activation = ours.cell.activation = keras.activations.gelu
    with caplog.at_level(logging.WARNING, "recurra"):
        assert ours(x).equal(stock(x)) and not explain(ours, x)
    assert caplog.text.count("runs on Keras's own loop, as its activation gelu") == 1


def test_another_hook_is_left(keras, monkeypatch, caplog):
    monkeypatch.setattr(keras.layers.RNN, "inner_loop", lambda self, sequences, states: None)
    assert "inner_loop" not in vars(accelerate(keras.layers.LSTM(UNITS)))
    assert "this version of its library has no inner_loop(" in caplog.text


def tagger(keras):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((STEPS,), dtype="int32"),
            layers.Embedding(9, WIDTH, mask_zero=True),
            layers.Bidirectional(layers.LSTM(UNITS, return_sequences=True, dropout=0.2)),
            layers.GRU(UNITS, recurrent_dropout=0.2),
            layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.SGD(0.1), "mse")
    return model


def test_fit_and_files(keras, tmp_path):
    x = np.random.default_rng(0).integers(0, 9, (24, STEPS))
    stock, ours = tagger(keras), accelerate(tagger(keras))
    for model in stock, ours:
        keras.utils.set_random_seed(1)
        model.fit(x, x[:, 0] / 9, batch_size=8, epochs=2, shuffle=False, verbose=0)
    for got, expected in zip(ours.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
    y = ours.predict(x, verbose=0)
    for twin in copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)):
        np.testing.assert_allclose(twin.predict(x, verbose=0), y, atol=1e-5)
    ours.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    code = """
        import sys
        sys.modules["recurra"] = None
        import keras, numpy as np
        data = np.load(sys.argv[1] + "/data.npz")
        model = keras.saving.load_model(sys.argv[1] + "/model.keras")
        np.testing.assert_allclose(model.predict(data["x"]), data["y"], atol=1e-5)
    """
    run_python(code, str(tmp_path), KERAS_BACKEND="torch", KERAS_HOME=str(tmp_path))


def test_compiled_and_exported(keras):
    x = random(ROWS, STEPS, WIDTH)
    stock, ours = twins(lambda: keras.layers.LSTM(UNITS), x)
    torch.testing.assert_close(torch.compile(ours, backend="eager")(x), stock(x))
    exported = torch.export.export(ours, (x,))
    assert "recurra" not in str(exported.graph)
    torch.testing.assert_close(exported.module()(x), stock(x))


def test_fit_with_jit_compile(keras, monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    x = np.random.default_rng(0).normal(size=(ROWS, STEPS, WIDTH))
    stock, ours = twins(lambda: keras.Sequential([keras.layers.LSTM(WIDTH)]), x)
    for model in stock, ours:
        model.compile("sgd", "mse", jit_compile=model is ours)
        calls = explain(model.fit, x, x[:, 0], epochs=2, shuffle=False, verbose=0)
    assert len(calls) == 2
    torch.testing.assert_close(ours(x), stock(x))


def test_another_back_end(tmp_path):
    code = """
        import keras, recurra.torch
        recurra.torch.accelerate(keras.Sequential([keras.layers.GRU(4, name="first")]))
    """
    message = run_python(code, KERAS_BACKEND="jax", KERAS_HOME=str(tmp_path)).stderr
    assert "left first (GRU), as Keras runs on jax; set KERAS_BACKEND=torch" in message
