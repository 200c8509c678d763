"""Feeds `recurra.load` damaged and hostile files: `python tests/support/file_fuzzer.py --help`.

A case passes if the file is refused with a message, or gives a net that runs, within the limits
below. Case k is the same in every run.
"""

import argparse
import collections
import contextlib
import copy
import io
import json
import math
import random
import signal
import sys
import tempfile
import time
import traceback
import warnings
import zipfile
from pathlib import Path

import numpy as np
import psutil
import safetensors.numpy

import own_cells
import recurra
from nets import random_weights
from random_cells import RandomCell
from recurra import cells, storage
from recurra.stack import weight_dtypes

MEMORY_LIMIT = 1 << 30  # bytes of address space, beyond what the process has at the start
TIME_LIMIT = 5  # CPU seconds for a case
COMPILED_SHARE = 0.02  # of the accepted graphs, which are also run as machine code
FORMATS = "recurra,safetensors,npz,onnx,pt,torchscript,sb3,json,keras,h5"
KERAS_LAYERS = ("both", "frozen", "leaky")

ODD_VALUES = [
    *(None, True, False, 0, 1, 2, 3, -1, 255, 1024, 1 << 20, 1 << 31, 1 << 63, 10**400),
    *(0.5, -0.0, 1e308, math.inf, -math.inf, math.nan, "", "x", "h", "../\0[red]", "a" * 5000),
    *([], {}, [[]], [0, 0], {"type": "LSTM", "options": {}}, {"type": "eval", "options": {}}),
    *("where", "concat", "slice", "sum", "broadcast", "noise", "saved", "product", "constant"),
    *("int8", "float64", "bidirectional", "packed", "skip", "F64", "I8", "BOOL", "F8_E4M3"),
]


def sound_files(formats, folder):
    """(format, content) of the files that cases start from."""
    states = recurra.State("a", 0.5), recurra.State("b", width=1)
    odd = cells.LSTM(peepholes=True, gate_clip=(-1, 2), gate_activation=cells.Activation("elu", 2))
    specs = [
        recurra.Spec(cells.GRU(), 3, 4, 2, direction="bidirectional"),
        recurra.Spec(cells.LSTM(), 3, 4, 2, weight_dtype="int8", zoneout=(0.1, 0.2), fill=2.0),
        recurra.Spec(odd, 4, 4, input_mode="skip", dtype="bfloat16", output_len=2),
        recurra.Spec(own_cells.augru, 3, 4, weight_dtype="float16"),
        recurra.Spec(own_cells.readout, 2, 3, 2),
        *(recurra.Spec(RandomCell(seed, states, (), None), 2, 4) for seed in range(4)),
    ]
    nets = [recurra.Net(spec, random_weights(spec), backend="reference") for spec in specs]
    named = {f"rnn.{name}": array.copy() for name, array in nets[0].weights.items()}
    for net in nets:
        net.save(folder / "sound")
        yield "recurra", (folder / "sound").read_bytes()
    yield "safetensors", safetensors.numpy.save(named)
    for write in np.savez, np.savez_compressed:
        write(file := io.BytesIO(), **named)
        yield "npz", file.getvalue()
    if "onnx" in formats:
        from recurra.onnx import writing

        yield "onnx", writing.model(specs[0], nets[0].weights, state=True).SerializeToString()
    if "pt" in formats:
        import torch

        tensors = {name: torch.from_numpy(array) for name, array in named.items()}
        torch.save({"model": tensors, "epoch": 3}, file := io.BytesIO())
        yield "pt", file.getvalue()
    if {"pt", "torchscript", "sb3"} & {*formats}:
        yield from _pytorch_files()
    lists = {name: array.tolist() for name, array in named.items()}
    yield "json", json.dumps({"model_data": {"skip": 1}, "state_dict": lists}).encode()
    gru = [np.ones(shape).tolist() for shape in [(2, 6), (2, 6), (2, 6)]]
    layers = [{"type": "gru", "activation": "tanh", "weights": gru}] * 2 + [{"type": "dense"}]
    yield "json", json.dumps({"in_shape": [None, 2], "layers": layers}).encode()
    for form, name in ("keras", "model.keras"), ("h5", "model.h5"), ("h5", "weights.h5"):
        yield form, (Path(__file__).parents[1] / "loading" / "keras2" / name).read_bytes()


def _pytorch_files():
    import torch
    from torch.nn.utils import parametrizations, prune

    def saved(save, value, **options):
        save(value, file := io.BytesIO(), **options)
        return file.getvalue()

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.GRU(2, 3, batch_first=True)).eval()
    traced = torch.jit.trace(model, torch.ones(1, 1, 2))
    for program in torch.jit.script(model[0]), traced, torch.jit.freeze(traced):
        yield "torchscript", saved(torch.jit.save, program)
    yield "sb3", _zipped({"data": b"{}", "policy.pth": saved(torch.save, model.state_dict())})
    prune.l1_unstructured(model[0], "bias_ih_l0", 0.5)
    yield "pt", saved(torch.save, model, _use_new_zipfile_serialization=False)
    parametrizations.weight_norm(model[0], "weight_ih_l0")
    parametrizations.spectral_norm(model[0], "weight_hh_l0")
    checkpoint = {"state": model.state_dict(), "notes": [collections.Counter("a"), np.ones(2)]}
    yield "pt", saved(torch.save, checkpoint, pickle_protocol=4)


def _zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return file.getvalue()


def damaged_member(draw, content):
    """A zip file whose checksums are right, so that the damage reaches the reader of a member."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    parsed = [name for name in members if name.endswith((".pkl", ".py", ".json", ".h5", ".pth"))]
    name = draw.choice(parsed if parsed and draw.random() < 0.9 else list(members))
    form = "json" if name.endswith(".json") else "member"
    return _zipped(members | {name: damaged_file(draw, form, members[name])})


def damaged_bytes(draw, content):
    data = bytearray(content)
    for _ in range(draw.choice([1, 1, 2, 8])):
        at = draw.randrange(draw.choice([12, 400, len(data) + 1]))
        noise, count = draw.randbytes(draw.choice([1, 1, 4, 8])), draw.choice([1, 8, 64])
        edits = [(len(noise), noise), (1, b"\xff"), (1, b"9"), (0, noise), (count, b"")]
        removed, added = draw.choice([*edits, *edits[:3], (len(data), b"")])
        data[at : at + removed] = added
    return bytes(data)


def damaged_tree(draw, root):
    """JSON data with a few entries changed, removed, repeated or taken from elsewhere."""
    for _ in range(draw.choice([1, 1, 1, 2, 4])):
        places, pending = [], [root]
        for holder in pending:
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            places += ((holder, key) for key in keys)
            pending += (holder[key] for key in keys if isinstance(holder[key], dict | list))
        if not places:
            break
        (holder, key), kind = draw.choice(places), draw.random()
        alike = [h[k] for h, k in places if type(h[k]) is type(holder[key])]
        if kind < 0.1:
            del holder[key]
        elif kind < 0.15 and isinstance(holder, list):
            holder[key : key + 1] = [holder[key]] * draw.choice([2, 300, 3000])
            break
        elif kind < 0.2 and isinstance(holder, dict):
            holder[draw.choice(list(recurra.Spec.__dataclass_fields__))] = draw.choice(ODD_VALUES)
            break
        else:
            holder[key] = copy.deepcopy(draw.choice(alike if kind < 0.65 else ODD_VALUES))
    return root


def damaged_file(draw, form, content):
    kind = draw.random()
    if content.startswith(b"PK") and kind < 0.8:
        return damaged_member(draw, content)
    if form == "json" and kind < 0.8:
        return json.dumps(damaged_tree(draw, json.loads(content))).encode()
    if form not in ("recurra", "safetensors") or kind < 0.15:
        return damaged_bytes(draw, content)
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    if form == "safetensors" or kind < 0.3:
        header = damaged_tree(draw, header)
    else:
        description = json.loads(header["__metadata__"]["recurra"])
        del description["crc32"]  # with it, no damaged spec would get as far as a run
        text = json.dumps(damaged_tree(draw, description))
        header["__metadata__"]["recurra"] = text
        if kind < 0.7 and (fitting := _with_fitting_arrays(text)):
            return fitting
    encoded = json.dumps(header).encode()
    return len(encoded).to_bytes(8, "little") + encoded + content[end:]


def _with_fitting_arrays(text):
    """A file that gets past the comparison of its spec with its arrays, if it can be small."""
    try:
        shapes = weight_dtypes.stored_shapes(storage.parse(text))
    except ValueError:
        return None
    if sum(math.prod(shape) + 100 for shape, _ in shapes.values()) > 100_000:
        return None
    arrays = {
        n: np.sin(np.arange(math.prod(s))).reshape(s).astype(t) for n, (s, t) in shapes.items()
    }
    return safetensors.numpy.save(arrays, {"recurra": text})


def outcome(draw, path, prefix):
    try:
        net = recurra.load(path, prefix, backend="reference")
    except ValueError as error:
        assert str(error).startswith(f"cannot load {path}: ") or "weights[" in str(error)
        assert len(str(error)) < 50_000
        return "refused"
    except MemoryError as error:
        assert "but this machine has" in str(error)  # asked beforehand, and not tried
        return "refused"
    spec, inputs = net.spec, dict(net.spec.cell.inputs)
    if max(spec.input_size, spec.output_size, *spec.state_sizes, *inputs.values()) > 4096:
        return "loaded"
    leading = (4,) if spec.layout == "packed" else (2, 2)
    x, *further = (np.ones((*leading, w), spec.dtype) for w in (spec.input_size, *inputs.values()))
    arguments = {"lengths": [2, 2], "inputs": dict(zip(inputs, further, strict=True))}
    y, _ = net(x, **arguments)
    assert y.shape[-1] == spec.output_size
    if hasattr(spec.cell, "__name__") and draw.random() < COMPILED_SHARE:
        compiled, _ = recurra.Net(spec, net.weights, backend="cpu")(x, **arguments)
        assert compiled.shape == y.shape
        return "compiled"
    return "ran"


def limit_memory():
    if sys.platform == "linux":
        process = psutil.Process()
        process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + MEMORY_LIMIT,) * 2)


@contextlib.contextmanager
def limited_time(seconds):
    """Windows has no timer of CPU time, so there a slow case counts only once it has ended."""

    def late(*_):
        raise KeyboardInterrupt(f"over {seconds} s")  # no `except Exception` can swallow it

    start = time.process_time()
    if hasattr(signal, "SIGPROF"):
        signal.signal(signal.SIGPROF, late)
        signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        if hasattr(signal, "SIGPROF"):
            signal.setitimer(signal.ITIMER_PROF, 0)
    if time.process_time() - start > seconds:
        late()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=30_000)
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    parser.add_argument("--formats", default=FORMATS)
    options = parser.parse_args()
    formats, counts, slowest = options.formats.split(","), collections.Counter(faults=0), 0
    warnings.simplefilter("ignore")
    recurra.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "case")
        files = [each for each in sound_files(formats, Path(folder)) if each[0] in formats]
        limit_memory()
        for case in range(options.first, options.first + options.cases):
            draw, start = random.Random(case), time.thread_time()
            try:
                with limited_time(TIME_LIMIT):
                    form, content = draw.choice(files)
                    path.write_bytes(damaged_file(draw, form, content))
                    prefix = draw.choice(KERAS_LAYERS) if form in ("keras", "h5") else None
                    counts[outcome(draw, path, prefix)] += 1
            except BaseException as error:  # a panic in Rust is no Exception
                if isinstance(error, KeyboardInterrupt) and not error.args:
                    raise
                counts["faults"] += 1
                print(f"case {case}: {traceback.format_exc(-3)[-2000:]}", file=sys.stderr)
            slowest = max(slowest, time.thread_time() - start)
    print(json.dumps({"cases": options.cases, **counts, "slowest_seconds": round(slowest, 2)}))
    sys.exit(counts["faults"] > 0)


if __name__ == "__main__":
    main()
