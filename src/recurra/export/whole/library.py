"""Writes a whole model's C library: an object file, a header and an example."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from recurra.backends.cpu import hardware
from recurra.backends.cpu.scan.frame_code import FrameCode
from recurra.base.checks import HALVES, Array
from recurra.base.limits import checked_choice
from recurra.export import objects, targets
from recurra.export.library import paths
from recurra.export.whole import text
from recurra.export.whole.code import ModelCode
from recurra.export.whole.interface import ModelInterface
from recurra.loading.onnx.whole import states as pairing
from recurra.loading.onnx.whole.model import WholeModel
from recurra.loading.onnx.whole.translate import TensorType, translated
from recurra.storage.atomic import write_files

MAX_WORK = 1 << 32  # multiply-adds in a frame


class Written(NamedTuple):
    files: tuple[Path, ...]
    likely_states: dict[str, str]  # outputs and inputs that look like pairs, and are not


def model_library(
    model: WholeModel,
    folder: Path,
    *,
    feed: Mapping[str, Array],
    fixed: Collection[str],
    states: Mapping[str, str],
    name: str,
    target: str | None,
    isa: str | None,
    weight_dtype: str | None,
) -> Written:
    """`feed` gives the inputs' shapes, and the values of the `fixed`. Raises NotCompilable."""
    if reason := hardware.obstacle():
        raise RuntimeError(f"weights are packed by the CPU back end, and {reason}")
    if weight_dtype is not None:
        checked_choice("weight_dtype, for a whole model,", weight_dtype, tuple(HALVES))
    machine = targets.machine(target, isa)
    types = {k: a if k in fixed else TensorType(a.shape, a.dtype) for k, a in feed.items()}
    frame, weights, *_ = translated(model, types, MAX_WORK, weight_dtype)
    inputs, outputs = ({a.name: a.shape for a in side} for side in (frame.inputs, frame.outputs))
    pairing.check(states, inputs, outputs)
    interface = ModelInterface(frame, states, name)
    code = ModelCode(interface, FrameCode(frame, weights, machine, weight_dtype))
    files, compiled = paths(folder, name, target), objects.compiled(code.module, machine.target)
    texts = [
        text.header(interface, code.scratch_bytes, machine, compiled.imports, weight_dtype),
        text.example(interface, files[0].name),
    ]
    if files[-1].suffix == ".mjs":
        texts.append(text.javascript_module(interface, code.scratch_bytes, compiled))
    folder.mkdir(parents=True, exist_ok=True)
    write_files(list(zip(files, [compiled.content, *map(str.encode, texts)], strict=True)))
    return Written(files, {} if states else pairing.suggested(inputs, outputs))
