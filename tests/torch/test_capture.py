"""The operators, and every way in which PyTorch turns a model into a graph."""

import functools
import io

import onnx
import onnxruntime
import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import recurra.torch
from own_cells import readout
from processes import run_python
from recurra import cells
from recurra.torch import Recurrent
from recurra.torch.execution import operators
from recurra.torch.execution.call import LayerCall
from recurra.torch.execution.stack import stack_for
from torch_models import (
    WIDTH,
    Model,
    PackingModel,
    RaggedModel,
    assert_close,
    assert_same_training,
    random,
    random_state,
    twins,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning"
)
LENGTHS = torch.tensor([2, 5, 1])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def operator_arguments(form):
    layer = recurra.torch.GRU(WIDTH, WIDTH, zoneout=0.3 * (form == "ragged")).double()
    operands = [random(5, 3, WIDTH), *layer.parameters(), random_state(layer, 3)]
    timing = [None] * 4
    if form == "ragged":
        timing = [LENGTHS, None, torch.rand(5, 3) < 0.3, torch.tensor(7)]
    if form == "packed":
        operands[0], timing[1] = random(7, WIDTH), torch.tensor([3, 2, 2])
    key = layer._describe(), True, form == "ragged"
    stack = stack_for(*key, operands[0], form == "packed")
    size = 0 if form == "no tape" else operators.tape_size(LayerCall(stack, operands))
    return (*key, operands, *timing), size


@pytest.mark.parametrize("form", ["padded", "ragged", "packed", "no tape"])
def test_opcheck(form):
    call, tape_size = operator_arguments(form)
    assert set(torch.library.opcheck(operators.forward, (*call, tape_size)).values()) == {"SUCCESS"}
    operands = [operand.detach() for operand in call[3]]
    call = (*call[:3], operands, *call[4:])
    y, *rest, tape = operators.forward(*call, tape_size)
    arguments = (*call, tape, [y, *[None] * len(rest)], [True] * len(operands))
    assert set(torch.library.opcheck(operators.backward, arguments).values()) == {"SUCCESS"}


def test_the_operators_check_their_arguments():
    call, tape_size = operator_arguments("padded")
    with pytest.raises(ValueError, match="the tape is"):
        operators.forward(*call, tape_size - 1)
    y, h, tape = operators.forward(*call, tape_size)
    with pytest.raises(ValueError, match="the tape is"):
        operators.backward(*call, tape[1:], [y, h], [True] * 6)
    with pytest.raises(ValueError, match=r"d:y is torch.float64 \(4, 3, 6\)"):
        operators.backward(*call, tape, [y[1:], h], [True] * 6)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compile_one_graph_for_every_size(backend):
    stock, ours = map(Model, twins("LSTM", 2, batch_first=True, dropout=0.5))
    compiled = torch.compile(ours.eval(), fullgraph=True, dynamic=True, backend=backend)
    assert_same_training(compiled, stock.eval(), random(3, 5, WIDTH), retain_graph=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_training(compiled, stock, random(4, 9, WIDTH), retain_graph=False)


def graphs_of(model, *inputs, **options):
    """The operators in each graph that training on each of the inputs compiles."""
    graphs = []

    def record(graph, example):
        graphs.append([str(n.target) for n in graph.graph.nodes if n.op == "call_function"])
        return make_boxed_func(graph)

    compiled = torch.compile(model, backend=aot_autograd(fw_compiler=record), **options)
    for x in inputs:
        compiled(x).sum().backward()
    return graphs


class Squashed(Model):
    def forward(self, x):
        return self.layer(x.sin())[0].cos()


def test_stock_layers_still_break_the_graph_and_ours_do_not():
    stock, ours = map(Squashed, twins("GRU"))
    assert not torch._dynamo.config.allow_rnn
    assert "aten.sigmoid" not in str(graphs_of(stock, random(5, 3, WIDTH)))  # not unrolled
    torch.compiler.reset()
    forward, _ = graphs_of(ours, random(5, 3, WIDTH))
    assert "recurra.forward.default" in forward


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("own", [False, True])
def test_calls_that_pytorch_runs_stay_outside_the_graph(own):
    make = functools.partial(Recurrent, cells.MinGRU()) if own else recurra.torch.LSTM
    model, x = Squashed(make(WIDTH, WIDTH, device="meta")), torch.ones(9, 3, WIDTH, device="meta")
    assert graphs_of(model, x)[:2] == [["aten.sin.default"], ["aten.cos.default"]]


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_in_one_graph_pytorchs_kernels_are_one_node(dropout):
    model = Model(recurra.torch.LSTM(WIDTH, WIDTH, 2, dropout=dropout, device="meta"))
    inputs = [torch.ones(steps, 3, WIDTH, device="meta") for steps in (4, 5, 7)]
    forward, backward = graphs_of(model, *inputs, fullgraph=True, dynamic=True)
    count = 2 if dropout else 1
    assert forward.count("recurra.vendor_rnn.default") == count
    assert backward.count("recurra.vendor_rnn_backward.default") == count


@pytest.mark.parametrize(("kind", "dropout"), [("projected", 0), ("GRU", 1e-30)])
def test_that_node_gives_pytorchs_results(kind, dropout):
    stock, ours = twins(kind, 2, bidirectional=True, dropout=dropout)
    recurra.torch.accelerate(ours, backend="vendor")
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    x, hx = random(5, 3, WIDTH), random_state(stock, 3)
    packed = pack_padded_sequence(x.detach(), LENGTHS, enforce_sorted=False)
    for arguments in (x, hx), (packed,):
        assert_same_training(compiled, stock, *arguments, retain_graph=False)


def test_a_packed_output_goes_into_a_compiled_function():
    def unpack(output):
        return pad_packed_sequence(output)[0].sin()

    x = pack_padded_sequence(random(5, 3, WIDTH), [5, 3, 2])
    compiled = torch.compile(unpack, backend="aot_eager")
    assert_close(*(with_gradients(compiled(m(x)[0]), x, retain_graph=False) for m in twins("GRU")))


def test_compile_packed_input_and_a_bare_layer():
    stock, ours = twins("GRU")
    x = pack_padded_sequence(random(5, 3, WIDTH).detach(), LENGTHS, enforce_sorted=False)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_training(compiled, stock, x, retain_graph=False)


def test_compile_a_users_cell_with_lengths_and_zoneout():
    model = RaggedModel(Recurrent(readout, WIDTH, WIDTH, zoneout=0.3).double())
    compiled, x = torch.compile(model, fullgraph=True, backend="aot_eager"), random(5, 3, WIDTH)

    def run(model):
        torch.manual_seed(1)
        y = model(x, LENGTHS)
        return y, *torch.autograd.grad(y.sum(), x)

    assert_close(run(compiled), run(model))
    assert not compiled(x, LENGTHS).equal(compiled(x, LENGTHS))


def exported(model, *arguments, strict=False):
    axes = {0: torch.export.Dim("steps")}, *[None] * (len(arguments) - 1)
    return torch.export.export(model, arguments, dynamic_shapes=axes, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_time_axis(strict):
    stock, ours = map(Model, twins("LSTM", 2))
    program = exported(ours, random(5, 3, WIDTH).detach(), strict=strict)
    assert "recurra.forward" in str(program.graph)
    assert_same_training(program.module(), stock, random(9, 3, WIDTH))


@pytest.mark.slow
def test_a_saved_export_runs_in_another_process(tmp_path):
    x, longer = random(5, 3, WIDTH).detach(), random(8, 3, WIDTH).detach()
    for name, cell in ("shipped", cells.MinGRU()), ("own", readout):
        model = RaggedModel(Recurrent(cell, WIDTH, WIDTH).double())
        torch.export.save(exported(model, x, LENGTHS), tmp_path / f"{name}.pt2")
        torch.save((longer, LENGTHS + 3, model(longer, LENGTHS + 3)), tmp_path / f"{name}.pt")
    run_python(
        """
import sys, torch, recurra.torch
def check(name):
    *arguments, expected = torch.load(f"{sys.argv[1]}/{name}.pt")
    got = torch.export.load(f"{sys.argv[1]}/{name}.pt2").module()(*arguments)
    torch.testing.assert_close(got, expected)
check("shipped")
check("own")
""",
        str(tmp_path),
    )


def reloaded(module):
    return torch.jit.load(io.BytesIO(module.save_to_buffer()))


@pytest.mark.parametrize(("kind", "node"), [("LSTM", "aten::lstm"), ("GRU", "aten::gru")])
def test_trace_gives_stock_nodes(kind, node):
    stock, ours = map(Model, twins(kind, 2, batch_first=True))
    traced = torch.jit.trace(ours, random(3, 5, WIDTH))
    assert node in str(traced.inlined_graph) and "recurra::" not in str(traced.inlined_graph)
    x = random(2, 7, WIDTH)
    assert_close(reloaded(traced)(x), stock(x))


def test_trace_of_what_stock_nodes_cannot_express():
    model = RaggedModel(Recurrent(cells.MinGRU(), WIDTH, WIDTH).double())
    traced = torch.jit.trace(model, (random(5, 3, WIDTH), LENGTHS))
    assert_same_training(traced, model, random(7, 2, WIDTH), torch.tensor([7, 0]))


@pytest.mark.parametrize("kind", ["projected", "GRU", "tanh", "relu"])
def test_script_leaves_the_live_model_accelerated(kind):
    stock, ours = twins(kind, 2, bidirectional=kind == "projected")
    model, x = Model(ours), random(5, 3, WIDTH)
    scripted = reloaded(torch.jit.script(model))
    assert model.layer is ours and type(ours) is not type(stock)
    assert_close([scripted(x), scripted(x[0])], [stock(x)[0], stock(x[0])[0]])
    assert_same_training(torch.jit.script(PackingModel(ours)), PackingModel(stock), x, LENGTHS)


class Stateful(Model):
    def forward(self, x, h, c):
        return self.layer(x, (h, c))


def test_script_with_a_state():
    stock, ours = twins(batch_first=True)
    scripted, x = torch.jit.script(Stateful(ours)), random(3, 5, WIDTH)
    assert_same_training(scripted, Stateful(stock), x, *random_state(stock, 3))
    with pytest.raises(torch.jit.Error, match="Expected hidden size"):
        scripted(x, *random_state(stock, 2))


@pytest.mark.parametrize(
    "layer", [recurra.torch.GRU(3, 4, zoneout=0.1), Recurrent(cells.MinGRU(), 3, 4)], ids=repr
)
def test_script_refuses_what_it_cannot_express(layer):
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.script(Model(layer))


def test_fx_sees_a_leaf():
    model = RaggedModel(twins()[1])
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["layer"]
    assert_same_training(traced, model, random(5, 3, WIDTH), LENGTHS)


def through_onnx(path, model, example, given, **options):
    """The operators in the exported model, and ONNX Runtime's result."""
    names = ["x", "lengths"][: len(example)]
    torch.onnx.export(model.eval(), example, path, input_names=names, **options)
    feed = {name: tensor.numpy() for name, tensor in zip(names, given, strict=True)}
    (y,) = onnxruntime.InferenceSession(path).run(None, feed)
    return [node.op_type for node in onnx.load(path).graph.node], torch.from_numpy(y)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("dynamo", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_onnx_export_gives_stock_nodes(kind, dynamo, tmp_path):
    stock, ours = map(Model, twins(kind, 2, torch.float32, bidirectional=True))
    example, x = torch.randn(5, 3, WIDTH), torch.randn(5 if dynamo else 8, 3, WIDTH)
    options = {} if dynamo else {"dynamo": False, "dynamic_axes": {"x": [0]}}
    nodes, y = through_onnx(tmp_path / "model.onnx", ours, (example,), (x,), **options)
    assert nodes.count(kind) == 2
    assert_close(y, stock(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cell", [cells.GRU(), cells.LayerNormGRU()], ids=repr)
def test_onnx_export_with_lengths(cell, tmp_path):
    model = RaggedModel(Recurrent(cell, WIDTH, WIDTH))
    example, given = ((torch.randn(5, 3, WIDTH), n) for n in (LENGTHS, torch.tensor([4, 0, 3])))
    nodes, y = through_onnx(tmp_path / "model.onnx", model, example, given, dynamo=False)
    assert ("GRU" in nodes) == (cell == cells.GRU())
    assert_close(y, model(*given))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["layer", "scripted", "Recurrent"])
def test_onnx_export_of_a_bare_layer(form):
    layer = twins("GRU", dtype=torch.float32)[1].eval()
    layer = Recurrent(cells.GRU(), WIDTH, WIDTH).eval() if form == "Recurrent" else layer
    file, x = io.BytesIO(), torch.randn(5, 3, WIDTH)
    model = torch.jit.script(Model(layer)) if form == "scripted" else layer
    torch.onnx.export(model, (x,), file, dynamo=False, input_names=["x"])
    y = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})[0]
    assert_close(torch.from_numpy(y), layer(x)[0])


def test_trace_checks_its_example():
    _, ours = twins()
    with pytest.raises(RuntimeError, match=r"hx\[0\] has shape"):
        torch.jit.trace(Stateful(ours), (random(5, 3, WIDTH), *random_state(ours, 2)))
