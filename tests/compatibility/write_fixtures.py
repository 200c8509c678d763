"""Stores one of everything that users can store, with the results that it gives.

    PYTHONPATH=CHECKOUT/src:tests/support python tests/compatibility/write_fixtures.py

CHECKOUT is a checkout of a release. The files go to the folder named after its version, and are
never written again. Those of 0.1.0 came from commit 0ee94c7, with PyTorch 2.13.
"""

import dataclasses
import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import recurra
import recurra.torch
import stored_cells
import stored_models
from recurra import Net, Spec, cells, ops
from recurra.torch import Recurrent, accelerate
from stored_cells import LENGTHS, Leaky, X, metered, weights_for
from stored_models import OwnGRUCell, OwnLSTM, Tagger

FOLDER = Path(__file__).with_name(recurra.__version__)
UNIMPORTABLE = recurra.cell(lambda p, x, h: recurra.math.tanh(p.linear("ih", x) + 0.25 * h))


def net(cell, num_layers=1, **options):
    spec = Spec(cell, 3, 4, num_layers, **options)
    return Net(spec, weights_for(spec))


def nets():
    both = {"direction": "bidirectional"}
    return {
        "lstm": net(cells.LSTM(peepholes=True, proj_size=2, gate_clip=(-1.0, 2.0)), 2, **both),
        "gru": net(cells.GRU(reset="before"), dtype="float64", fill=-1.0, zoneout=0.25),
        "rnn": net(cells.RNN(cells.Activation("elu", 0.5)), reverse_cell=cells.RNN(), **both),
        **{name: net(cells.GRU(), weight_dtype=name) for name in ("int8", "float16", "bfloat16")},
        "function": net(metered, 2),
        "dataclass": net(Leaky(0.3), reverse_cell=Leaky(0.6), **both),
        "unimportable": net(UNIMPORTABLE, 2),
    }


def streams():
    for name, cell in {"lstm": cells.LSTM(), "unimportable": UNIMPORTABLE}.items():
        stream = net(cell).stream(2)
        stream.step(X.astype(np.float32))
        yield f"stream-{name}", stream


def raised(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def objects():
    shipped = [getattr(cells, name) for name in cells.__all__ if name != "Activation"]
    plain, x = net(cells.GRU()), X.astype(np.float32)
    node = ops.find("ai.onnx", "GRU").node(hidden_size=2)
    prepared = node.prepare(stored_cells.onnx_weights())
    prepared.run({"X": X})
    result = recurra.precision.Result(1e-3, 1e-4, 0.99, 100, 1e-5)
    loaded = recurra.load(FOLDER / "function.safetensors")
    return {
        **{f"net-{name}": one for name, one in nets().items()},
        **dict(streams()),
        **{f"cell-{kind.__name__}": kind() for kind in shipped},
        **{f"operator-{one.domain}-{one.name}-{one.version}": one for one in ops.registered()},
        "cell-function": metered,
        "cell-wrapped": recurra.cell(stored_cells.plain_step),
        "cell-stored": loaded.spec.cell,
        "net-loaded": loaded,
        "spec": Spec(cells.LSTM(), 3, 4, 2, zoneout=(0.1, 0.2), dropout=0.5),
        "spec-own": Spec(Leaky(0.3), 3, 4, compute_dtype="float64"),
        "spec-used": dataclasses.replace(plain.spec, dtype="float64"),
        "parameters": dict(plain.spec.parameters),
        "state": recurra.State("m", -1.0, 2),
        "activation": cells.Activation("hard_sigmoid", 0.25),
        "seqdata": recurra.SeqData(x[:, :, None], lengths=np.c_[LENGTHS], fill=0.5),
        "explanation": plain.explain(x),
        "data-gradients": recurra.train.DataGradients(1.0, None, None),
        "comparison": recurra.precision.Comparison({"float32": result}, {"int8": "too deep"}),
        "node": node,
        "prepared": prepared,
        "ports": node.operator.ports(node.settings),
        "size": ops.Size(3, "X"),
        "reorder": ops.Reorder("Y", "after", "TNDH", "TDNH"),
        "cannot-run": recurra.CannotRun("why"),
        "trace-error": recurra.TraceError("why"),
        "argument-error": raised(lambda: recurra.torch.GRU(3, 4)(torch.ones(1, 1, 2))),
    }


def modules():
    kinds = nn.RNN, nn.LSTM, nn.GRU, nn.RNNCell, nn.LSTMCell, nn.GRUCell, OwnLSTM, OwnGRUCell
    called = accelerate(Tagger(nn.LSTM(3, 2, 2, bidirectional=True)))
    stored_models.results(called)
    return {
        **{kind.__name__: accelerate(kind(3, 4)) for kind in kinds},
        "called": called,
        "forced": accelerate(nn.GRUCell(3, 4), backend="cpu"),
        "zoneout": recurra.torch.GRU(3, 4, zoneout=0.25, algorithm="standard").eval(),
        "recurrent-shipped": Recurrent(cells.LayerNormLSTM(), 3, 4),
        "recurrent-function": Recurrent(metered, 3, 4, 2),
        "recurrent-dataclass": Recurrent(Leaky(0.3), 3, 4, bidirectional=True),
    }


def save_without_paths(traced, path):
    """The debug records of a trace hold the paths of the machine that made it."""
    torch.jit.save(traced, whole := io.BytesIO())
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            if not name.endswith(".debug_pkl"):
                target.writestr(name, source.read(name))


def write_torch_files(expected):
    for name, module in modules().items():
        torch.save(module, FOLDER / f"{name}.pt")
        expected[f"{name}.pt"] = stored_models.results(module)
    lengths = torch.tensor(LENGTHS)
    exported = {
        "lstm": Tagger(accelerate(nn.LSTM(3, 4))),
        "gru-lengths": Tagger(accelerate(nn.GRU(3, 2, bidirectional=True)), lengths),
        "own-cell": Tagger(Recurrent(UNIMPORTABLE, 3, 4)),
    }
    for name, model in exported.items():
        program = torch.export.export(model, (stored_models.X,))
        for node in program.graph.nodes:  # it holds the paths of the machine that wrote it
            node.meta.pop("stack_trace", None)
        torch.export.save(program, FOLDER / f"{name}.pt2")
        expected[f"{name}.pt2"] = stored_models.results(model)
    # Only a trace of what PyTorch's own operators lack holds an operator of ours.
    for name in "gru-lengths", "own-cell":
        traced = torch.jit.trace(exported[name], stored_models.X)
        save_without_paths(traced, FOLDER / f"{name}.torchscript")
        expected[f"{name}.torchscript"] = stored_models.results(exported[name])


def main():
    FOLDER.mkdir()
    torch.manual_seed(0)
    expected, pickles = {}, {}
    for name, one in nets().items():
        one.save(FOLDER / f"{name}.safetensors")
        expected[f"{name}.safetensors"] = stored_cells.results(one)
    for name, thing in objects().items():
        try:
            pickles[name] = pickle.dumps(thing, 4)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            print(f"this release cannot pickle {name}: {error}")
        else:
            expected[name] = stored_cells.results(thing)
    write_torch_files(expected)
    (FOLDER / "pickles.pickle").write_bytes(pickle.dumps(pickles, 4))
    (FOLDER / "expected.pickle").write_bytes(pickle.dumps(expected, 4))


if __name__ == "__main__":
    main()
