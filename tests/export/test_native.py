"""Nets exported for this machine, linked by gcc and called from C."""

import re
import subprocess

import numpy as np
import pytest

import exported
import nets
import oracles
import own_cells
import recurra
import toolchains
from platforms import needs_linux
from recurra import cells, math
from recurra.backends.cpu import hardware
from recurra.export import c_library, library


def assert_bits_of_the_jit(result, net, x, state):
    """On Arm, the JIT takes the input's product of a small int8 net in float32."""
    if net.spec.weight_dtype == "int8" and hardware.host().isa.unpacks_16_bits:
        nets.assert_close(result, net(x, state), 4 / 127)
    else:
        nets.assert_same_bits(result, net(x, state))


@pytest.mark.parametrize("cell", nets.SHIPPED)
def test_shipped_cells_match_the_oracle_and_have_the_bits_of_the_jit(cell, tmp_path):
    net = nets.random_net(nets.SHIPPED[cell], "cpu")
    x, state, result = exported.check(net, tmp_path)
    nets.assert_same_bits(result, net(x, state))


@pytest.mark.parametrize("weight_dtype", ["float16", "bfloat16", "int8"])
def test_quantized_weights_shrink_the_object(weight_dtype, tmp_path):
    """At this size no level pads the units, and the JIT's kernel could split them among threads."""
    net = nets.random_net(cells.GRU(), "cpu", 9, 160, weight_dtype=weight_dtype)
    x, state, result = exported.check(net, tmp_path)
    assert_bits_of_the_jit(result, net, x, state)
    whole = sum(array.nbytes for array in net.weights.values())
    assert library.paths(tmp_path, "net", None)[0].stat().st_size < whole * (
        0.4 if weight_dtype == "int8" else 0.65
    )


BOTH = {"direction": "bidirectional"}
OPTIONS = {
    "stack": {"num_layers": 3, "layout": "batch_major", "bias": "none", "fill": 9.0},
    "reverse": {"direction": "reverse", "output_len": 9, "num_layers": 2},
    "concat": BOTH | {"num_layers": 3},
    "sum": BOTH | {"num_layers": 2, "merge": "sum", "output_len": 1},
    "two stacks": BOTH | {"num_layers": 3, "merge": "sum", "merge_at": "end"},
    "two cells": BOTH | {"reverse_cell": cells.RNN("relu"), "input_mode": "skip"},
    "last steps": {"num_layers": 2, "output_len": 10},
    "float64": {"dtype": "float64", "layout": "packed"},
}


@pytest.mark.parametrize("options", OPTIONS)
def test_options_mean_what_they_do_in_python(options, tmp_path):
    c_library(net := nets.random_net(cells.RNN(), "reference", **OPTIONS[options]), tmp_path)
    for steps in (0, 8, 21):
        x, state = nets.random_input(net, steps, 1), nets.random_state(net, 1)
        expected = oracles.run(net.spec, net.weights, x, state)
        nets.assert_close(exported.run(net, tmp_path, x, state), expected)


@pytest.mark.parametrize(
    "options", [{"zoneout": 0.25, "dropout": 0.5}, BOTH | {"weight_dtype": "int8"}], ids=str
)
def test_stacks_that_the_oracle_lacks_have_the_bits_of_the_jit(options, tmp_path):
    c_library(net := nets.random_net(cells.RNN(), "cpu", num_layers=2, **options), tmp_path)
    x, state = nets.random_input(net, 21, 1), nets.random_state(net, 1)
    assert_bits_of_the_jit(exported.run(net, tmp_path, x, state), net, x, state)


@pytest.mark.parametrize("cell", [cells.SLSTM(), own_cells.readout, own_cells.running_sum])
def test_reset_gives_the_declared_initial_values(cell, tmp_path):
    c_library(net := nets.random_net(cell, "reference", num_layers=2), tmp_path)
    x = nets.random_input(net, 10, 1)
    nets.assert_close(exported.run(net, tmp_path, x), net(x))


def test_further_inputs_are_further_arguments(tmp_path):
    c_library(net := nets.random_net(own_cells.augru, "reference", **BOTH), tmp_path)
    x = nets.random_input(net, 11, 1)
    inputs = {"attention": np.linspace(0, 1, 11, dtype=np.float32).reshape(11, 1, 1)}
    nets.assert_close(exported.run(net, tmp_path, x, None, inputs), net(x, inputs=inputs))


def test_nan_spreads_from_its_step_and_gates_saturate(tmp_path):
    c_library(net := nets.random_net(cells.LSTM(), "reference"), tmp_path)
    x = nets.random_input(net, 12, 1)
    x[2, 0, 0], x[9, 0, 3] = 1e30, np.nan
    y, _ = result = exported.run(net, tmp_path, x)
    assert np.isfinite(y[:9]).all() and np.isnan(y[9:]).all()
    nets.assert_close(result, oracles.run(net.spec, net.weights, x))


@pytest.mark.parametrize("options", [{}, BOTH | {"num_layers": 2, "output_len": 3}])
@pytest.mark.parametrize(("compiler", "standard"), [("gcc", "c99"), ("g++", "c++11")])
def test_the_example_prints_the_last_output(options, compiler, standard, tmp_path):
    net = nets.random_net(own_cells.augru, "reference", **options)
    code, _, example = c_library(net, tmp_path / "new" / "folder", name="attend")
    program = toolchains.build(
        tmp_path, example, code, flags=[f"-std={standard}"], compiler=compiler
    )
    lines = toolchains.execute(program).decode().splitlines()
    x = (np.add.outer(range(20), range(nets.WIDTH))[:, None] % 8 / 8).astype(np.float32)
    y, _ = net(x, inputs={"attention": x[..., :1]})
    assert len(lines) == (1 if options else 2)
    for line in lines:
        nets.assert_close(np.array(line.split()[1:], np.float32), y[-1, 0, :6])


@needs_linux
def test_two_nets_link_into_one_program(tmp_path):
    pair = {"one": cells.RNN(), "two": cells.RNN("relu")}
    pair = {name: nets.random_net(cell, "reference") for name, cell in pair.items()}
    for name, net in pair.items():
        code, *_ = c_library(net, tmp_path, name=name)
        listing = subprocess.check_output(["nm", "--extern-only", code], text=True)
        assert listing.split()[2::3] == [f"{name}_reset", f"{name}_sequence", f"{name}_step"]
        assert "U" not in listing.split()
        assert subprocess.check_output(["size", code], text=True).split()[7:9] == ["0", "0"]
    (tmp_path / "main.c").write_text("""
        #include <stdio.h>
        #include "one.h"
        #include "two.h"
        int main(void) {
            static char scratch[ONE_STEP_SCRATCH_BYTES + TWO_STEP_SCRATCH_BYTES];
            float x[ONE_INPUT_SIZE] = {1}, between[TWO_INPUT_SIZE], y[TWO_OUTPUT_SIZE];
            one_state one;
            two_state two;
            one_reset(&one), two_reset(&two);
            one_step(&one, scratch, x, between), two_step(&two, scratch, between, y);
            return !fwrite(two.state_h[0], sizeof y, 1, stdout);
        }
    """)
    output = toolchains.execute(toolchains.build(tmp_path, "main.c", "one.o", "two.o"))
    expected, _ = pair["two"](pair["one"](np.eye(1, nets.WIDTH, dtype=np.float32))[0])
    nets.assert_close(np.frombuffer(output, np.float32), expected[0])


@pytest.mark.parametrize(
    ("states", "members"),
    [
        (("int", "größe */ #error\n"), ["state_int", "state_gr_e_error"]),
        (("α", "β"), ["state_0", "state_1"]),  # noqa: RUF001
    ],
)
def test_a_cells_own_names_become_c_names(states, members, tmp_path):
    def step(p, x, a, b, **inputs):
        return math.tanh(p.linear("ih", x) + b * inputs["default"]), a

    step.__name__ = "*/ #error ??/\n"
    net = nets.random_net(recurra.cell(states, inputs={"default": 1})(step), "reference")
    code, header, example = c_library(net, tmp_path)
    assert re.findall(r"float (state\w*)\[", header.read_text("ascii")) == members
    assert toolchains.execute(toolchains.build(tmp_path, example, code))


def test_the_same_net_gives_the_same_files(tmp_path):
    net = nets.random_net(cells.LSTM(), "reference")
    first = [path.read_bytes() for path in c_library(net, tmp_path)]
    assert [path.read_bytes() for path in c_library(net, tmp_path)] == first


@recurra.cell
def reuses_a_matrix(p, x, h):
    return math.tanh(h + sum(math.tanh(p.linear("w", part)) for part in x.split(4)))


@pytest.mark.parametrize("weight_dtype", [None, "float16"])
def test_a_matrix_that_a_cell_reuses_is_stored_once(weight_dtype, tmp_path):
    net = nets.random_net(reuses_a_matrix, "reference", 512, 128, weight_dtype=weight_dtype)
    size = c_library(net, tmp_path)[0].stat().st_size
    assert size < 2 * 128 * 128 * (2 if weight_dtype else 4)
    x = nets.random_input(net, 11, 1)
    nets.assert_close(exported.run(net, tmp_path, x), net(x))
