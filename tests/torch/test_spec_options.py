"""Each option of a spec or a cell works on every back end that takes it, or is refused by name."""

import dataclasses

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import oracles
import recurra
from recurra import cells
from recurra.torch import Recurrent, accelerate, explain
from recurra.torch.execution.stack import Stack
from torch_models import WIDTH, RaggedModel, assert_close, flat, random, with_gradients

pytestmark = pytest.mark.filterwarnings("ignore:.*plain PyTorch operations")
LENGTHS = [5, 0, 1, 3]
TWO_WAY = {"direction": "bidirectional", "num_layers": 2}
LEAKY = cells.Activation("leaky_relu", 0.3)
CASES = {
    "skip": (cells.GRU(), {"input_mode": "skip", **TWO_WAY}),
    "merge at the end": (cells.RNN(), {"merge_at": "end", "merge": "sum", **TWO_WAY}),
    "two stacks": (cells.RNN(), {"merge_at": "end", **TWO_WAY}),
    "reverse cell": (cells.RNN(), {"reverse_cell": cells.RNN(LEAKY, gate_clip=0.5), **TWO_WAY}),
    "reverse weights": (cells.LSTM(), {"reverse_cell": cells.LSTM(peepholes=True), **TWO_WAY}),
    "fill": (cells.RNN(), {"fill": -7.0, "merge": "sum", **TWO_WAY}),
    "output_len": (cells.RNN(), {"output_len": 2, "fill": 3.0, **TWO_WAY}),
    "long output_len": (cells.RNN(), {"output_len": 9}),
    "one bias": (cells.GRU(biases="candidate"), {"bias": "recurrent"}),
    "attention": (cells.AUGRU(reset="before", gate_activation="hard_sigmoid"), {}),
    "clips": (
        cells.LSTM(proj_size=3, gate_clip=0.7, stored_cell_clip=(-0.1, 0.2), proj_clip=0.05),
        {},
    ),
    "coupled": (
        cells.LSTM(
            coupling="forget_from_input",
            read_cell_clip=0.2,
            candidate_activation="softsign",
            output_activation=cells.Activation("elu", 0.5),
        ),
        {},
    ),
    "forget bias": (cells.LSTM(coupling="input_from_forget", forget_bias=1.0), {}),
}


def layer_of(name, **more):
    cell, options = CASES[name]
    return Recurrent(cell, WIDTH, WIDTH, **options, **more).double()


def test_the_cases_here_and_in_the_other_files_cover_every_option():
    here = {name for _, options in CASES.values() for name in options}
    below = {"dtype", "compute_dtype", "weight_dtype", "matmul_precision"}
    elsewhere = {"layout", "dropout", "input_dropout", "recurrent_dropout", "zoneout"}
    options = {field.name for field in dataclasses.fields(recurra.Spec)[3:]}
    assert options == here | below | elsewhere


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("lengths", [None, LENGTHS], ids=["whole", "ragged"])
def test_values_and_gradients(name, lengths):
    layer, x = layer_of(name), random(5, 4, WIDTH)
    inputs = {key: random(5, 4, width) for key, width in layer.spec.cell.inputs.items()}
    y, state = oracles.run(
        layer.spec,
        {key: weight.numpy() for key, weight in layer.state_dict().items()},
        x.detach().numpy(),
        lengths=lengths,
        inputs={key: value.detach().numpy() for key, value in inputs.items()},
    )
    found = {}
    for backend in "cpu", "torch_ops", "reference":
        accelerate(layer, backend=backend)
        results = layer(x, lengths=lengths, inputs=inputs)
        assert_close(results, [*map(torch.from_numpy, (y, *state))])
        found[backend] = with_gradients(results, x, list(inputs.values()), layer)
        with torch.no_grad():
            assert_close(layer(x, lengths=lengths, inputs=inputs), results)
    assert_close(found["cpu"], found["torch_ops"])  # the latter are autograd's own
    assert_close(found["reference"], found["torch_ops"])


@pytest.mark.parametrize("name", CASES)
def test_pytorchs_own_kernels_are_not_given_what_they_would_ignore(name):
    layer, x = layer_of(name, backend="vendor"), random(5, 4, WIDTH)
    inputs = {key: random(5, 4, width) for key, width in layer.spec.cell.inputs.items()}
    with pytest.raises(ValueError, match="PyTorch's own kernels do not take"):
        layer(x, inputs=inputs)


def test_two_stacks_draw_the_same_masks_on_both_routes():
    layer, x, found = layer_of("two stacks", dropout=0.5), random(5, 4, WIDTH), []
    for backend in "cpu", "torch_ops":
        torch.manual_seed(1)
        found.append(with_gradients(accelerate(layer, backend=backend)(x), x, layer))
    assert_close(*found)


def test_output_len_in_a_compiled_graph_and_batch_first():
    model = RaggedModel(layer_of("output_len", batch_first=True))
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for steps in 5, 7:
        x, lengths = random(4, steps, WIDTH), torch.tensor(LENGTHS)
        y = compiled(x, lengths)
        assert y.shape == (4, 2, 2 * WIDTH)
        assert_close(
            with_gradients(y, x, model, retain_graph=False),
            with_gradients(model(x, lengths), x, model),
        )


def test_a_fill_of_nan_reaches_no_gradient():
    x = random(5, 4, WIDTH)
    for backend in "cpu", "torch_ops":
        layer = Recurrent(cells.RNN(), WIDTH, WIDTH, fill=torch.nan, backend=backend).double()
        y, _ = layer(x, lengths=LENGTHS)
        assert y.isnan().all(2).sum(0).tolist() == [5 - length for length in LENGTHS]
        assert torch.autograd.grad(y.square().sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("backend", ["cpu", "torch_ops"])
@pytest.mark.parametrize(
    ("dtype", "compute"),
    [(torch.float32, "float64"), (torch.float16, "float32"), (torch.bfloat16, "float32")],
)
def test_data_narrower_than_the_arithmetic_is_rounded_once(dtype, compute, backend):
    options = {"compute_dtype": compute, "backend": backend}
    layer = Recurrent(cells.GRU(), WIDTH, WIDTH, dtype=dtype, **options)
    wide = Recurrent(cells.GRU(), WIDTH, WIDTH, dtype=getattr(torch, compute), **options)
    wide.load_state_dict(layer.state_dict())
    x = random(20, 4, WIDTH, dtype=dtype)
    assert layer.spec.dtype == str(dtype).removeprefix("torch.")

    def run(layer, x):
        results = layer(x)
        return [*flat(results), *torch.autograd.grad(results[0].sum(), [x, *layer.parameters()])]

    expected = [tensor.to(dtype) for tensor in run(wide, x.to(getattr(torch, compute)))]
    torch.testing.assert_close(run(layer, x), expected, rtol=0, atol=0)
    with torch.no_grad():
        torch.testing.assert_close(layer(x)[0], expected[0], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_tensors_in_every_form(dtype):
    layer = recurra.torch.GRU(WIDTH, WIDTH, dtype=dtype)
    x, cell = random(5, 4, WIDTH, dtype=dtype), recurra.torch.GRUCell(WIDTH, WIDTH, dtype=dtype)
    cell.load_state_dict({k.removesuffix("_l0"): w for k, w in layer.state_dict().items()})
    y, _ = layer(x)
    options = True, 1, 0.0, False, False, False
    same = [
        layer(pack_padded_sequence(x, [5] * 4))[0].data.view_as(y),
        recurra.torch.gru(x, torch.zeros_like(x[:1]), list(layer.parameters()), *options)[0],
        torch.vmap(lambda row: layer(row)[0], 1, 1)(x),
        torch.export.export(layer, (x.detach(),)).module()(x)[0],
    ]
    torch.testing.assert_close(same, [y] * 4, rtol=0, atol=0)
    for backend in "auto", "cpu":
        with torch.no_grad():
            step = accelerate(cell, backend=backend)(x[0])
        torch.testing.assert_close(step, y[0], rtol=0, atol=4 * torch.finfo(dtype).eps)


def test_wider_arithmetic_keeps_a_single_step_from_pytorchs_kernels():
    layer = Recurrent(cells.RNN(), WIDTH, WIDTH, compute_dtype="float64")
    (explanation,) = explain(layer, torch.randn(1, 4, WIDTH))
    assert explanation.backend == "cpu"
    assert "compute_dtype='float64'" in explanation.others["vendor"]


def test_refusals():
    with pytest.raises(ValueError, match=r"weight_dtype .* recurra\.Net"):
        Recurrent(cells.RNN(), WIDTH, WIDTH, weight_dtype="int8")
    half = Recurrent(cells.RNN(), WIDTH, WIDTH, fill=-1e9).half()
    with pytest.raises(ValueError, match="beyond the range of float16"):
        half(random(5, 2, WIDTH, dtype=torch.float16), lengths=[5, 3])
    packed = pack_padded_sequence(random(5, 2, WIDTH), [5, 3])
    with pytest.raises(ValueError, match="output_len cannot be used with a PackedSequence"):
        layer_of("output_len")(packed)


def test_matmul_precision_reaches_the_kernels(monkeypatch):
    asked, program = [], Stack.program

    def recorded(stack, schedule):
        asked.append(schedule.matmul_precision)
        return program(stack, schedule)

    monkeypatch.setattr(Stack, "program", recorded)
    layer = Recurrent(cells.GRU(), WIDTH, WIDTH, matmul_precision="medium")
    layer(torch.ones(5, 3, WIDTH))[0].sum().backward()
    assert set(asked) == {"medium"}
