"""The options that fix a whole ONNX model's inputs (--shape, --value, --state), and its export."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from recurra.base.checks import Array
from recurra.cli.common.nets import pairs
from recurra.export.whole.library import model_library
from recurra.loading.onnx.graphs import OnnxModel
from recurra.loading.onnx.whole import states as pairing
from recurra.loading.onnx.whole.model import WholeModel
from recurra.loading.onnx.whole.tensor import NotCompilable
from recurra.loading.onnx.whole.translate import NeedsValues
from recurra.onnx.runtime import feeds


class _Input(NamedTuple):
    """As ONNX Runtime describes one. An export does not need ONNX Runtime."""

    name: str
    type: str
    shape: list[int | str]


class Request(NamedTuple):
    source: Path
    model: WholeModel
    files: set[Path]  # that were read
    feed: dict[str, Array]
    fixed: list[str]
    states: dict[str, str]

    @classmethod
    def of(
        cls, source: Path, shape: list[str] | None, value: list[str] | None, state: list[str] | None
    ) -> Request:
        try:
            with OnnxModel(source) as file:
                model, files = WholeModel(file), {source, *file.external_files()}
        except ValueError as error:
            raise ValueError(f"cannot export {source} whole: {error}") from error
        declared = model.inputs()
        inputs = [
            _Input(name, f"tensor({dtype})", [""] if sizes is None else sizes)
            for name, (dtype, sizes) in declared.items()
        ]
        shapes, values = pairs("--shape", shape), pairs("--value", value)
        files |= {Path(text) for text in values.values() if text.endswith(".npy")}
        try:
            feed, states = feeds.made(inputs, shapes, values, ()), pairs("--state", state)
        except ValueError as error:
            outputs = {y: model.graph.shapes.get(y, []) for y in model.graph.outputs}
            advice = pairing.advice({one.name: one.shape for one in inputs}, outputs)
            raise ValueError(f"{error}. {advice}") from None
        for name, (_, sizes) in declared.items():
            if sizes is not None and not pairing.may_equal(sizes, given := feed[name].shape):
                raise ValueError(f"{name!r} has the shape {pairing.text(sizes)}, not {list(given)}")
        return cls(source, model, files, feed, list(values), states)

    def exported(
        self, folder: Path, name: str, target: str | None, isa: str | None, weight_dtype: str | None
    ) -> tuple[tuple[Path, ...], str]:
        """The files, and a note for the user."""
        try:
            files, likely = model_library(
                self.model,
                folder,
                feed=self.feed,
                fixed=self.fixed,
                states=self.states,
                name=name,
                target=target,
                isa=isa,
                weight_dtype=weight_dtype,
            )
        except NotCompilable as error:
            wanted = error.names if isinstance(error, NeedsValues) else ()
            advice = "".join(f"; give --value {one}=NUMBER" for one in wanted)
            raise ValueError(f"cannot export {self.source} whole: {error}{advice}") from error
        flags = " ".join(f"--state {y}={x}" for y, x in likely.items())
        return files, flags and f"To keep what looks like a state inside, add {flags}"
