"""ONNX Runtime's own int8 LSTM, DynamicQuantizeLSTM."""

from collections.abc import Mapping

import numpy as np

from recurra.cpu import hardware
from recurra.schedule import Array

OP_TYPE = "DynamicQuantizeLSTM"
INPUTS = ("W_scale", "W_zero_point", "R_scale", "R_zero_point")  # after those of an LSTM
_FASTER_ON = ("avx2",)  # the instruction sets on which ours has been measured against it, and won


def obstacle() -> str | None:
    """ONNX Runtime uses the machine's best level, whichever Recurra is set to."""
    ours, best = hardware.host().isa.name, hardware.runnable()[0].name
    if ours == best and ours in _FASTER_ON:
        return None
    return f"Recurra's int8 ({ours}) is not known to be faster than ONNX Runtime's ({best})"


def dequantized(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """An LSTM's weights. Its matrices are transposed, with a scale for each one or each column."""
    result = {name: array for name, array in arrays.items() if name not in INPUTS}
    for name in ("W", "R"):
        matrix, scale, zero = (arrays[name + part] for part in ("", "_scale", "_zero_point"))
        fitting = (matrix.shape[:1], matrix.shape[::2])
        if matrix.ndim != 3 or scale.shape not in fitting or zero.shape not in fitting:
            raise ValueError(
                f"{name}, its scale and its zero point have the shapes {matrix.shape}, "
                f"{scale.shape} and {zero.shape}, which do not fit each other"
            )
        scale, zero = (a.astype(np.float32).reshape(len(matrix), -1, 1) for a in (scale, zero))
        result[name] = (np.ascontiguousarray(matrix.swapaxes(1, 2)) - zero) * scale
    return result
