"""Packed weights of 16 bits, which are widened to float32 as they are read."""

from typing import NamedTuple

import numpy as np

from recurra.backends.cpu.hardware import Isa
from recurra.backends.cpu.kernel.weight_formats import FORMATS
from recurra.base.checks import Array
from recurra.base.limits import dtype_named
from recurra.jit.ir import I16, I32, IrValue, elementwise, select


def holds(dtype: str, array: Array) -> bool:
    with np.errstate(over="ignore"):
        rounded = array.astype(dtype_named(dtype)).astype(np.float32)
    return bool(np.isfinite(rounded).all() and (rounded == array).all())


class Halves(NamedTuple):
    dtype: str  # "float16" or "bfloat16"
    isa: Isa

    def widened(self, halves: IrValue) -> IrValue:
        return FORMATS[self.dtype].widened(self.isa, False, halves)[0]

    def narrowed(self, value: IrValue) -> IrValue:
        """Of finite numbers that the type holds exactly."""
        bits = value.convert("bitcast", I32)
        if self.dtype == "bfloat16":
            return (bits >> 16).convert("trunc", I16)
        size = elementwise("fabs", value)
        normal = (size.convert("bitcast", I32) >> 13) - (112 << 10)
        magnitude = select(size < 2.0**-14, (size * 2.0**24).convert("fptosi", I32), normal)
        return (magnitude | bits >> 16 & 0x8000).convert("trunc", I16)
