"""`enable` and `disable`, and `python -m recurra.torch`."""

import contextlib
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.flop_counter import FlopCounterMode

import recurra.torch
from recurra.torch import accelerate, disable, enable, explain
from torch_models import (
    STOCK,
    WIDTH,
    Model,
    assert_close,
    flat,
    random,
    random_state,
    twins,
    with_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    disable()


def ran(model, *arguments):
    return [each.backend for each in explain(model, *arguments)]


def is_ours(layer):
    return type(layer(random(5, 3, WIDTH))[0].grad_fn).__name__ == "RecurraBackward"


@pytest.mark.parametrize("kind", STOCK)
@pytest.mark.parametrize("form", ["padded", "batch_first", "packed"])
def test_stock_layers_run_on_our_kernels(kind, form):
    layer, _ = twins(kind, 2, bidirectional=True, batch_first=form == "batch_first")
    x, hx = random(3, 3, WIDTH), random_state(layer, 3)
    if form == "packed":
        x = pack_padded_sequence(x, [2, 3, 1], enforce_sorted=False)
    expected = with_gradients(layer(x, hx), x, hx, layer)
    with enable():
        assert_close(with_gradients(layer(x, hx), x, hx, layer), expected)
        for mode in torch.no_grad, torch.inference_mode:
            with mode():
                results = flat(layer(x, hx))
                assert ran(layer, x, hx) == ["cpu"]
            assert_close(results, expected[: len(results)])
            assert results[0].stride() == expected[0].stride()


def test_on_off_and_nested():
    layer, _ = twins()
    with enable():
        with enable():
            assert is_ours(layer)
        assert is_ours(layer)
    assert not is_ours(layer)
    with pytest.raises(KeyError), enable():
        raise KeyError
    assert not is_ours(layer)
    enable()
    enable()
    assert is_ours(layer)
    disable()
    assert not is_ours(layer) and ran(layer, random(5, 3, WIDTH)) == []


def test_what_is_stored_stays_stock_and_torchscript_gains():
    model, x = Model(twins()[0]), random(5, 3, WIDTH)
    with enable():
        assert b"recurra" not in pickle.dumps(model)
        assert "aten.lstm.input" in str(torch.export.export(model, (x,)).graph)
        for captured in torch.jit.script(model), torch.jit.trace(model, x):
            assert "aten::lstm" in str(captured.inlined_graph)
            assert ran(torch.jit.load(io.BytesIO(captured.save_to_buffer())), x) == ["cpu"]


def test_exports_with_a_free_batch_decompose_as_stocks_do():
    def operators():
        model, x = Model(twins(dtype=torch.float32)[0]).eval(), torch.randn(2, 3, WIDTH)
        program = torch.export.export(model, (x,), dynamic_shapes=[{1: torch.export.Dim("batch")}])
        return [node.target for node in program.run_decompositions().graph.nodes]

    with enable():
        found = operators()
    assert found == operators()


@pytest.mark.slow
def test_onnx_export_with_a_free_batch():
    pytest.importorskip("onnxscript")
    model, x = Model(twins(dtype=torch.float32)[0]).eval(), torch.randn(5, 4, WIDTH)
    with enable():
        program = torch.onnx.export(model, (x[:, :3].clone(),), dynamic_shapes=[{1: "batch"}])
    torch.testing.assert_close(program(x)[0], flat(model(x))[0])


def test_other_devices_are_left_alone():
    layer, x = nn.GRU(2, 3, device="meta"), torch.empty(5, 4, 2, device="meta")
    with enable(), torch.inference_mode():
        assert layer(x)[0].shape == (5, 4, 3) and ran(layer, x) == []


def test_a_layer_forced_onto_pytorchs_kernels_stays_there():
    with enable():
        assert not is_ours(accelerate(twins()[1], backend="vendor"))


@pytest.mark.parametrize("kind", STOCK)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
def test_autocast_gives_stocks_dtypes_or_errors(kind, packed, given):
    layer, x = twins(kind, 2, torch.float32)[0], torch.randn(5, 3, WIDTH).to(given)
    x, outcomes = pack_padded_sequence(x, [5, 3, 2]) if packed else x, []
    for manager in contextlib.nullcontext, enable:
        with manager(), torch.autocast("cpu"):
            try:
                outcomes.append(flat(layer(x)))
            except RuntimeError as error:  # oneDNN has no bfloat16 on some processors
                outcomes.append(str(error))
    if isinstance(outcomes[0], str):
        assert outcomes[1] == outcomes[0]
    else:
        torch.testing.assert_close(*outcomes, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("x", "h"),
    [
        (random(0, 3, WIDTH), random(1, 3, WIDTH)),
        (random(5, 3, 4), random(1, 3, WIDTH)),
        (random(5, 3, WIDTH), random(1, 2, WIDTH)),
        (random(5, 3, WIDTH, dtype=torch.float32), random(1, 3, WIDTH)),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_errors_are_stocks(x, h, grad):
    weights, messages = list(twins("GRU")[0].parameters()), []
    for manager in contextlib.nullcontext, enable:
        with manager(), torch.set_grad_enabled(grad), pytest.raises(RuntimeError) as caught:
            torch.gru(x, h, weights, True, 1, 0.0, False, False, False)
        messages.append((caught.type, str(caught.value)))
    assert messages[0] == messages[1]


def test_each_call_left_to_stock_has_its_reason():
    (layer, _), x = twins("GRU"), random(5, 3, WIDTH)
    cases = {
        "transformed": lambda: torch.func.grad(lambda x: layer(x)[0].sum())(x),
        "empty": lambda: layer(x[:, :0]),
        "complex": lambda: nn.RNN(2, 2, dtype=torch.complex64)(torch.ones(3, 1, 2) + 0j),
        "slower": lambda: nn.RNN(2, 2)(torch.ones(1, 1, 2)),
        "num_layers": lambda: nn.RNN(1, 1, 1025)(torch.ones(1, 1, 1)),
    }
    with enable():
        for reason, call in cases.items():
            (explanation,) = explain(call)
            assert explanation.backend == "vendor" and reason in explanation.backend_reason


def test_flops_are_counted():
    (layer, _), x = twins(), random(5, 3, WIDTH)
    with enable(), FlopCounterMode(display=False) as counter:
        assert ran(layer, x) == ["cpu"]
    assert counter.get_total_flops() == 2 * 5 * 3 * 4 * WIDTH * (WIDTH + WIDTH)


def test_unpacking_gives_stocks_results_from_one_copy():
    x = pack_padded_sequence(random(5, 3, WIDTH), [5, 3, 2])
    expected = with_gradients(pad_packed_sequence(x, True, 2.0, 7)[0], x)
    with enable():
        assert_close(with_gradients(pad_packed_sequence(x, True, 2.0, 7)[0], x), expected)
        assert "IndexCopy" in str(pad_packed_sequence(x)[0].grad_fn.next_functions)


@pytest.mark.parametrize(
    "how", ["script", *(pytest.param(how, marks=pytest.mark.slow) for how in ("beside", "module"))]
)
def test_an_unedited_program(how, tmp_path):
    (tmp_path / "sibling.py").write_text("import torch\nlayer = torch.nn.GRU(6, 6).double()\n")
    (tmp_path / "train.py").write_text(
        "import os, sys, torch\n"
        "os.chdir(os.path.dirname(__file__))\n"
        "from sibling import layer\n"
        "y = layer(torch.ones(5, 3, 6).double())[0]\n"
        "print(__name__, type(y.grad_fn).__name__, *sys.argv[1:])\n"
        "sys.exit(3)\n"
    )
    program = {"script": [tmp_path / "train.py"], "beside": ["train.py"]}.get(how, ["-m", "train"])
    folder = None if how == "script" else tmp_path
    command = [sys.executable, "-m", recurra.torch.__name__, *program, "-m", "--help", "--", "x"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert (done.returncode, done.stdout) == (3, "__main__ RecurraBackward -m --help -- x\n")
    assert "no effect" not in done.stderr


@pytest.mark.parametrize(
    ("layer", "ending"),
    [("GRU", ""), ("GRUCell", ""), pytest.param("GRUCell", "exit()", marks=pytest.mark.slow)],
)
def test_the_command_tells_whether_it_took_effect(layer, ending, tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, torch\n"
        f"for _ in range(2): torch.nn.{layer}(6, 6)(torch.ones(5, 6))\n"
        f"print(*sys.argv[1:])\n{ending}\n"
    )
    command = [sys.executable, "-m", recurra.torch.__name__, "-v", "train.py", "-v", "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=True)
    assert done.stdout == "-v train.py\n"
    assert done.stderr.count("recurra: enable: calls of torch.gru go to") == (layer == "GRU")
    assert ("had no effect" in done.stderr) == (layer == "GRUCell")
