"""Exported cells with axes, run from C against their own Python on plain arrays."""

import shutil
import subprocess

import numpy as np
import pytest

import exported
import recurra
from axes_cells import Decoder, Filter, LiquidTimeConstant, Mamba2, problem_for, run_plainly
from recurra import Fixed, Spec
from recurra.export import c_library
from toolchains import ARM64, build, execute

slow = pytest.mark.slow
BOTH = {"num_layers": 2, "direction": "bidirectional"}


@pytest.mark.parametrize(
    ("cell", "options", "target"),
    [
        (Filter(), {}, None),
        pytest.param(Filter(), BOTH | {"merge": "sum", "dtype": "float64"}, None, marks=slow),
        pytest.param(Mamba2(4, 16, 16), {"num_layers": 3}, None, marks=slow),
        pytest.param(LiquidTimeConstant(), {"direction": "reverse"}, None, marks=slow),
        pytest.param(Decoder(), {"num_layers": 2, "output_len": 3}, None, marks=slow),
        pytest.param(Decoder(), BOTH | {"output_len": 9}, None, marks=slow),
        pytest.param(Mamba2(), {}, ARM64, marks=slow),
        pytest.param(Mamba2(), {}, "wasm32", marks=pytest.mark.platforms),
        pytest.param(Mamba2(), {}, "cortex-m4", marks=pytest.mark.platforms),
    ],
    ids=repr,
)
def test_sequences_and_steps(cell, options, target, tmp_path):
    problem = problem_for(Spec(cell, 2, 4, **options), 19, 1, state=bool(options))
    c_library(net := problem.net(backend="reference"), tmp_path, target=target)
    inputs = {
        name: array.reshape(*array.shape[: 1 if isinstance(cell.inputs[name], Fixed) else 2], -1)
        for name, array in (problem.inputs or {}).items()
    }
    y, state = exported.run(
        net, tmp_path, problem.arrays["x"], problem.state, inputs, target=target
    )
    expected = run_plainly(problem)
    outputs, final = expected[: -len(state)], expected[-len(state) :]
    for found, wanted in zip((y, *state), (np.concatenate(outputs, -1), *final), strict=True):
        tolerance = 1e-11 if found.dtype == np.float64 else 2e-5
        np.testing.assert_allclose(found.ravel(), wanted.ravel(), rtol=tolerance, atol=tolerance)


@recurra.cell(inputs={"table": Fixed((3, 2))})
def embedding(p, x, h, table):
    return h + table[x[0]]


LOOK_UPS = """
#include "net.h"
static char scratch[NET_SEQUENCE_SCRATCH_BYTES(2)];
int main(void) {
    net_state state;
    float table[] = {0, 1, 2, 3, 4, 5}, x[] = {2, 1, 1e9f}, y[4];
    net_reset(&state);
    if (net_sequence(&state, scratch, x, table, y, 2) || y[2] != 6 || y[3] != 8) return 1;
    if (net_sequence(&state, scratch, x + 1, table, y, 2) != 1) return 2;
    if (net_step(&state, scratch, x + 2, table, y) != 1) return 3;
    return net_step(&state, scratch, x, table, y);
}
"""


@slow
def test_a_look_up_outside_its_table_is_reported(tmp_path):
    code, header, example = c_library(recurra.Net(Spec(embedding, 1, 2), {}), tmp_path)
    assert "input_table[6]" in header.read_text()
    (tmp_path / "main.c").write_text(LOOK_UPS)
    execute(build(tmp_path, tmp_path / "main.c", code))
    whole, stepped = execute(build(tmp_path, example, code)).decode().splitlines()
    assert whole.split(":")[1] == stepped.split(":")[1][3:]


@slow
@pytest.mark.skipif(not shutil.which("node"), reason="Node.js is not installed")
def test_from_javascript(tmp_path):
    c_library(recurra.Net(Spec(embedding, 1, 2), {}), tmp_path, target="wasm32")
    script = """
        import { load } from "./net.mjs";
        const stream = await load(), inputs = { table: [0, 1, 2, 3, 4, 5] };
        console.log(...stream.run([2, 1], { inputs }));
        try { stream.run([3], { inputs }); } catch (error) { console.log(error.message); }
    """
    (tmp_path / "main.mjs").write_text(script)
    printed = subprocess.check_output(["node", "main.mjs"], cwd=tmp_path, text=True)
    assert printed.splitlines() == ["4 5 6 8", "a look-up's index is outside its table"]
