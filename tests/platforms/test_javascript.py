"""The JavaScript module of a WebAssembly export, in Node.js, with no linker."""

import json
import subprocess

import numpy as np
import pytest

import nets
import oracles
import own_cells
import recurra
from recurra import cells, math
from recurra.export import c_library

pytestmark = [pytest.mark.platforms, pytest.mark.slow]


def evaluate(net, folder, body, **arrays):
    """What a JavaScript function returns. It sees `module`, a new `stream` and the flat arrays."""
    c_library(net, folder, target="wasm32")
    given = json.dumps({name: array.ravel().tolist() for name, array in arrays.items()})
    (folder / "main.mjs").write_text(f"""
        import * as module from "./net.mjs";
        const stream = await module.load(), {{ {", ".join(arrays)} }} = {given};
        const result = await (async () => {{ {body} }})();
        console.log(JSON.stringify(result, (_, v) => ArrayBuffer.isView(v) ? [...v] : v));
    """)
    return json.loads(subprocess.check_output(["node", folder / "main.mjs"]))


def assert_close(got, expected, dtype="float32"):
    nets.assert_close(np.array(got, dtype), expected.ravel())


def test_pieces_of_any_length_go_on_from_each_other(tmp_path):
    """The long piece makes the memory grow."""
    net = nets.random_net(cells.LSTM(), "reference", 7, 21, 2)
    x, (h, c) = nets.random_input(net, 3000, 1), nets.random_state(net, 1)
    body = """
        stream.state = { h, c };
        const edges = [0, 0, 1, 2, 2990, 3000].map((step) => step * module.inputSize);
        const pieces = edges.slice(1).map((stop, k) => stream.run(x.slice(edges[k], stop)));
        return [pieces.flatMap((piece) => [...piece]), stream.state];
    """
    y, state = evaluate(net, tmp_path, body, x=x, h=h, c=c)
    expected, final = oracles.run(net.spec, net.weights, x, (h, c))
    for got, wanted in zip([y, state["h"], state["c"]], [expected, *final], strict=True):
        assert_close(got, wanted)


def test_streams_are_independent_and_can_be_reset(tmp_path):
    net = nets.random_net(cells.SLSTM(), "reference")
    body = """
        const bytes = (await import("node:fs")).readFileSync(new URL("net.wasm", import.meta.url));
        const other = new module.Stream(await module.compile(bytes)), first = stream.run(x);
        const out = new Float32Array(first.length), second = other.run(x, { out });
        stream.reset();
        return [first, second === out && out, stream.run(x)];
    """
    x = nets.random_input(net, 9, 1)
    for y in evaluate(net, tmp_path, body, x=x):
        assert_close(y, net(x)[0])


def test_further_inputs_two_directions_and_float64(tmp_path):
    options = {"direction": "bidirectional", "output_len": 3, "num_layers": 2, "dtype": "float64"}
    net = nets.random_net(own_cells.augru, "reference", **options)
    x, attention = nets.random_input(net, 11, 1), np.linspace(0, 1, 11).reshape(11, 1, 1)
    body = "return stream.run(x, { inputs: { attention } })"
    y = evaluate(net, tmp_path, body, x=x, attention=attention)
    assert_close(y, net(x, inputs={"attention": attention})[0], "float64")


def test_wrong_arrays_are_named_and_leave_the_state(tmp_path):
    body = """
        const calls = [
            () => stream.run(x.slice(1)),
            () => stream.run(x),
            () => stream.run(x, { inputs: { attention: [1] }, out: [] }),
            () => stream.run({ length: 11 * 2 ** 30 }),
            () => (stream.state = { h: [1] }),
        ];
        const messages = calls.map((call) => { try { call(); } catch (e) { return e.message; } });
        return [messages, stream.state.h];
    """
    net = nets.random_net(own_cells.augru, "reference")
    messages, h = evaluate(net, tmp_path, body, x=nets.random_input(net, 1, 1))
    assert h == [0] * 11 and messages == [
        "x has 10 numbers; expected a multiple of 11",
        "attention has no numbers; expected 1",
        "out has 0 numbers; expected 11",
        "1073741824 steps need more than 2 GiB; give fewer at a time",
        "h has 1 numbers; expected 11",
    ]


def test_a_cells_own_names_stay_text(tmp_path):
    name = '"; throw 1; `${x}` \u2028 */'
    cell = recurra.cell((name,))(lambda p, x, h: math.tanh(p.linear("ih", x) + h))
    net = nets.random_net(cell, "reference")
    assert evaluate(net, tmp_path, "return Object.keys(stream.state)") == [name]


def test_a_decaying_state_ends_at_zero_and_is_never_subnormal(tmp_path):
    """Nine tenths of the least subnormal round to itself, so the state would stay there."""
    cell = recurra.cell(lambda p, x, h: 0.9 * h + x)
    body = "return stream.run([1, ...Array(1999).fill(0)])"
    y = np.array(evaluate(nets.random_net(cell, "reference", 1, 1), tmp_path, body))
    np.testing.assert_allclose(y, 0.9 ** np.arange(2000), rtol=1e-4, atol=2**-63)
    assert y[-1] == 0 and y[y != 0].min() > 2**-64
