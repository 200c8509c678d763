"""Stresses the compiler of whole ONNX models: `python tests/support/model_stress.py --help`.

`graphs` compiles random models, runs them with every array against a guard page, and compares
them with ONNX Runtime. `damaged` gives damaged models to `export --whole`, and to a session or to
`inspect`: each must give a message, or ONNX Runtime's results. Case k is the same in every run.
"""

import argparse
import collections
import faulthandler
import json
import logging
import random
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
from typer.testing import CliRunner

from file_fuzzer import damaged_bytes, limit_memory, limited_time
from guards import GuardedArrays
from onnx_graphs import options
from random_onnx import random_model
from recurra.backends.cpu.scan import frame_program
from recurra.cli import app
from recurra.loading.onnx.whole.table import OPERATORS
from recurra.onnx import InferenceSession
from recurra.onnx.runtime import whole
from whole_models import (
    assert_same,
    compiled,
    decoder_model,
    keras_loop,
    on_stock,
    streaming_model,
    translation,
)

ODD_INTEGERS = [0, 0, 1, 2, 3, 5, -1, -2, -7, 100, 70_000, 1 << 31, 1 << 40, 2**63 - 1, -(2**63)]
ODD_WORDS = [
    b"",
    b"wrap",
    b"reverse",
    b"SAME_UPPER",
    b"SAME_LOWER",
    b"VALID",
    b"ii,...->j",
    b"\xff",
]


def graph_case(case, _):
    model, feed = random_model(case, operators=(4, 10, 20)[case % 3])
    translated, guarded = translation(model, feed), GuardedArrays(random.Random(case))
    numpy = mock.Mock(wraps=np, empty=guarded.empty, array=guarded.copy)
    numpy.configure_mock(ndarray=np.ndarray, dtype=np.dtype, uint8=np.uint8, uint64=np.uint64)
    with (
        mock.patch.object(frame_program, "np", numpy),
        mock.patch.object(frame_program.memory, "aligned", guarded.aligned),
    ):
        got = compiled(translated, feed)
    assert_same(got, on_stock(model, feed), 1e-4)
    return "agreed"


def _graphs(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _damage_list(draw, items, odd):
    at = draw.randrange(len(items) + 1)
    items[at : at + draw.choice([0, 1, 1, 1])] = draw.choice([[], *([[draw.choice(odd)]] * 3)])


def _damage_attribute(draw, node, others):
    if not node.attribute or draw.random() < 0.2:
        node.attribute.append(draw.choice([*others, onnx.helper.make_attribute("axis", 1)]))
    attribute = draw.choice(node.attribute)
    if draw.random() < 0.2:
        node.attribute.remove(attribute)
    elif attribute.ints:
        _damage_list(draw, attribute.ints, ODD_INTEGERS)
    elif attribute.s:
        attribute.s = draw.choice(ODD_WORDS)
    elif attribute.f:
        attribute.f = draw.choice([0, -1, np.inf, np.nan])
    else:
        attribute.i = draw.choice(ODD_INTEGERS)


def _damage_constant(draw, tensor):
    array, kind = onnx.numpy_helper.to_array(tensor).copy(), draw.random()
    if kind < 0.6 and array.size:
        array.flat[draw.randrange(array.size)] = np.array(draw.choice(ODD_INTEGERS)).astype(
            array.dtype
        )
    elif kind < 0.8:
        array = array.astype(draw.choice(["f2", "f4", "f8", "i4", "i8", "u1", "?"]))
    else:
        array = draw.choice([array[None], array.ravel(), array.ravel()[:0], array.T])
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))


def damaged_model(draw, content):
    """One thing changed in the graph, or a few bytes."""
    model, kind = onnx.load_from_string(content), draw.random()
    graph = draw.choice(list(_graphs(model.graph)))
    node = draw.choice(graph.node)
    names = ["", "nothing", *(name for one in graph.node for name in (*one.input, *one.output))]
    if kind < 0.1:
        return damaged_bytes(draw, content)
    if kind < 0.25:
        node.op_type = draw.choice(sorted(OPERATORS))
    elif kind < 0.4:
        _damage_list(draw, draw.choice([node.input, node.input, node.output]), names)
    elif kind < 0.45:
        model.opset_import[0].version = draw.randrange(1, 25)
    elif kind < 0.5 and graph.initializer:
        _damage_list(draw, draw.choice(graph.initializer).dims, ODD_INTEGERS)
    elif kind < 0.75 and graph.initializer:
        _damage_constant(draw, draw.choice(graph.initializer))
    else:
        holders = [one for one in graph.node if one.attribute]
        others = [attribute for one in holders for attribute in one.attribute]
        _damage_attribute(draw, draw.choice([node, *holders]), others)
    return model.SerializeToString()


def _command(*words):
    """Whether it succeeded. If not, it must have given a message."""
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert not result.exit_code or "error: " in result.output, result.output
    return not result.exit_code


def damaged_case(case, folder):
    draw, path = random.Random(case), folder / "model.onnx"
    makers = [streaming_model, decoder_model, keras_loop, *[lambda: random_model(case, 3)] * 9]
    content, feed = draw.choice(makers)()
    path.write_bytes(content := damaged_model(draw, content))
    shapes = [f"--shape={name}={','.join(map(str, a.shape))}" for name, a in feed.items()]
    exported = _command("export", path, "--whole", "-o", folder / "build", *shapes)
    try:
        expected = on_stock(content, feed)
    except Exception:
        _command("inspect", path, "--seconds=0", *shapes)
        return "exported, and refused by ONNX Runtime" if exported else "refused"
    level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = InferenceSession(content, options(graph_optimization_level=level))
    with mock.patch.object(whole, "is_slower", return_value=False):
        got, reason = session.run(None, feed), session.explain(whole=True)[0].reason
    assert not any(sign in reason for sign in ("compiling it failed", "would differ")), reason
    if not reason and all(np.abs(a.astype(float)).max(initial=0) < 1e4 for a in expected):
        assert_same(got, expected, 1e-3)
    return "left to ONNX Runtime" if reason else "agreed"


def main():
    trials = {"graphs": graph_case, "damaged": damaged_case}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    given, counts, slowest = parser.parse_args(), collections.Counter(faults=0), 0
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(4)
    faulthandler.enable()
    if given.trial == "damaged":
        limit_memory()
    with tempfile.TemporaryDirectory() as folder:
        for case in range(given.first, given.first + given.cases):
            start = time.process_time()
            print(f"case {case}", end="\r", file=sys.stderr)  # the last one shows after a crash
            try:
                with limited_time(10):
                    counts[trials[given.trial](case, Path(folder))] += 1
            except (Exception, KeyboardInterrupt) as error:
                if isinstance(error, KeyboardInterrupt) and not error.args:
                    raise
                counts["faults"] += 1
                print(f"case {case}: {traceback.format_exc(-3)[-1500:]}", file=sys.stderr)
            slowest = max(slowest, time.process_time() - start)
    print(json.dumps({"cases": given.cases, **counts, "slowest_seconds": round(slowest, 2)}))
    sys.exit(counts["faults"] > 0)


if __name__ == "__main__":
    main()
