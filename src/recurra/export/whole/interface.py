"""The C interface of a whole model. The object code and the header both follow it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from recurra.export.interface import c_names, check_name
from recurra.graph.axes.frame import Argument, Frame


class Array(NamedTuple):
    """An argument of the step function, or a member of the state."""

    name: str  # in C
    tensor: Argument

    @property
    def c_type(self) -> str:
        dtype = self.tensor.dtype
        return {"float32": "float", "bool": "uint8_t"}.get(dtype, f"{dtype}_t")

    @property
    def itemsize(self) -> int:
        return np.dtype(self.tensor.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.tensor.size * self.itemsize


class Member(NamedTuple):
    array: Array  # its tensor is the model's input
    output: Argument  # which becomes its next value
    start: int  # bytes into the state


def _arrays(prefix: str, tensors: Sequence[Argument]) -> list[Array]:
    """Names are in lower case, so that they still differ in the upper case of macros."""
    return list(map(Array, c_names(prefix, [one.name.lower() for one in tensors]), tensors))


class ModelInterface:
    """`states` maps outputs to inputs."""

    def __init__(self, frame: Frame, states: Mapping[str, str], name: str) -> None:
        check_name(name)
        self.frame, self.name = frame, name
        self.inputs = _arrays("in", [x for x in frame.inputs if x.name not in states.values()])
        self.outputs = _arrays("out", [y for y in frame.outputs if y.name not in states])
        sources = {states[y.name]: y for y in frame.outputs if y.name in states}
        self.members, self.state_bytes = list[Member](), 0
        kept = _arrays("state", [x for x in frame.inputs if x.name in sources])
        for array in sorted(kept, key=lambda one: -one.itemsize):  # so that C adds no padding
            x, y = array.tensor, sources[array.tensor.name]
            if (x.shape, x.dtype) != (y.shape, y.dtype):
                raise ValueError(
                    f"cannot feed the output {y.name!r}, {y.dtype} {list(y.shape)}, "
                    f"to the input {x.name!r}, {x.dtype} {list(x.shape)}"
                )
            self.members.append(Member(array, y, self.state_bytes))
            self.state_bytes += array.nbytes
