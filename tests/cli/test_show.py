"""`recurra.show` and `recurra show`."""

import re
import textwrap

import numpy as np
import pytest
from typer.testing import CliRunner

import nets
import recurra
from random_cells import random_cell_problem
from recurra import Spec, cells
from recurra.backends.cpu import hardware
from recurra.cli import app


@pytest.fixture
def shown(capsys):
    def text(*args, **options):
        recurra.show(*args, **options)
        return capsys.readouterr().out

    return text


def command(*args):
    return CliRunner().invoke(app, ["show", *map(str, args)])


def executed(text, title, values):
    """Runs a printed step as NumPy code. `next h` becomes `next_h`, and `d:h` becomes `d_h`."""
    values |= {"sigmoid": lambda a: 1 / (1 + np.exp(-a)), "tanh": np.tanh, "copy": np.copy}
    values |= {"column_sums": lambda a: a.sum(0)}
    for line in text.split(f"\n{title}")[1].split("\n\n")[0].splitlines():
        if re.search(r" \+?= ", line):
            exec(
                re.sub(r"\b(next |d:)", lambda m: m[1][:-1] + "_", line.split("  (")[0].strip()),
                values,
            )
    return values


def test_the_printed_gru_is_the_gru_and_its_gradients(shown):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    stock = torch.nn.GRUCell(3, 4).double()
    x, h, dy = (torch.randn(2, width).double().requires_grad_() for width in (3, 4, 4))
    (y := stock(x, h)).backward(dy)
    given = {"x": x, "h": h, "d_y": dy, "d_h": 0 * h, **dict(stock.named_parameters())}
    values = {name: tensor.detach().numpy() for name, tensor in given.items()} | {"tape": {}}
    values |= {f"d_{name}": 0 * values[name] for name in stock.state_dict()}
    text = shown(Spec(cells.GRU(), 3, 4), training=True)
    for title in ("Forward step", "Tape", "Backward step"):
        executed(text, title, values)
    expected = {"y": y, "next_h": y, "d_x": x.grad, "next_d_h": h.grad}
    for name, tensor in (
        expected | {f"d_{n}": p.grad for n, p in stock.named_parameters()}
    ).items():
        np.testing.assert_allclose(values[name], tensor.detach(), atol=1e-12, err_msg=name)


@pytest.mark.parametrize("seed", range(12))
def test_any_cell_defines_each_value_once_before_its_use(seed, shown):
    for step in re.split(
        r"\n(?:Forward|Backward) step", shown(random_cell_problem(seed).spec, training=True)
    )[1:]:
        defined = set()
        for target, expression in re.findall(r"^ +(.*?) \+?= (.*)", step, re.MULTILINE):
            assert set(re.findall(r"\bv\d+\b", expression)) <= defined | set(
                re.findall(r"d:(v\d+)", step)
            )
            defined.add(target)


@pytest.mark.parametrize("batch", [1, 64])
def test_the_plan_is_the_one_that_a_call_gets(batch, shown):
    net = nets.random_net(cells.RNN(), "cpu", 8, 16)
    explanation = net.explain(nets.random_input(net, 200, batch))
    assert explanation.algorithm_reason in shown(net, steps=200, batch=batch)
    assert "4 threads divide the rows" in shown(net, steps=200, batch=64, threads=4)


def test_layers_that_differ_are_shown_apart(shown):
    spec = Spec(cells.RNN(), 3, 4, 3, direction="bidirectional", reverse_cell=cells.RNN("relu"))
    users = ["layer 0", "layer 0, in reverse", "layers 1 to 2", "layers 1 to 2, in reverse"]
    assert re.findall("Forward step of (.*)", shown(spec)) == users


def test_without_a_cpu_back_end_the_step_is_still_shown(shown, monkeypatch):
    monkeypatch.setattr(hardware, "obstacle", lambda: "it needs Linux")
    assert re.search("tanh.*it needs Linux", shown(Spec(cells.RNN(), 3, 4)), re.DOTALL)
    with pytest.raises(recurra.CannotRun, match="it needs Linux"):
        shown(Spec(cells.RNN(), 3, 4), assembly=True)


def test_the_command_takes_a_cell_a_module_or_a_file(shown, tmp_path, monkeypatch):
    spec = Spec(cells.GRU(reset="before"), 3, 4, 2)
    sizes = "--input-size", 3, "--hidden-size", 4, "--set", "num_layers=2"
    assert command("gru(reset=before)", *sizes).output == shown(spec)
    monkeypatch.chdir(tmp_path)
    recurra.Net(spec, recurra.train.initial_weights(spec), backend="reference").save("gru")
    assert command("gru", "--training", "--batch", 5).output == shown(spec, training=True, batch=5)
    code = """
        import recurra
        wave = recurra.cell(["a\\x1b"])(lambda p, x, h: recurra.math.sin(p.linear("ih", x)) + h)
    """
    (tmp_path / "my_waves.py").write_text(textwrap.dedent(code))
    output = command("my_waves:wave", "--assembly").output
    assert "= sin(v1)" in output and "time_loop:" in output and "\x1b" not in output


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["grew"], "a cell must be one of"),
        (["absent.onnx"], "absent.onnx"),
        (["absent_module:cell"], "cannot import absent_module:cell"),
        (["math:absent"], "cannot import math:absent"),
        (["math:pi"], "must be a cell such as"),
        (["gru", "--prefix", "a"], "are for a file"),
        (["gru", "--training", "--weight-dtype", "int8"], "for inference only"),
    ],
)
def test_the_command_refuses_plainly(args, message):
    result = command(*args)
    assert result.exit_code == 1 and message in result.output


def test_the_function_refuses_plainly():
    with pytest.raises(TypeError, match="show takes a Spec"):
        recurra.show(cells.GRU())
    with pytest.raises(ValueError, match="steps must be"):
        recurra.show(Spec(cells.GRU(), 3, 4), steps=0)
