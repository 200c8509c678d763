"""ONNX Runtime's own int8 LSTM, DynamicQuantizeLSTM."""

from collections.abc import Mapping

import numpy as np

from recurra.backends.cpu import hardware
from recurra.stack.schedule import Array

OP_TYPE = "DynamicQuantizeLSTM"
INPUTS = ("W_scale", "W_zero_point", "R_scale", "R_zero_point")  # after those of an LSTM
_BAND = 32  # rows transposed at a time, which then stay in the cache
_FASTER_ON = ("avx2",)  # the instruction sets on which ours has been measured against it, and won
_LARGEST_UNASKED = 256  # hidden size


def obstacle(hidden_size: int, weight_dtype: str | None) -> str | None:
    """Why such a node is better left. ONNX Runtime uses the best level, whichever is ours."""
    ours, best = hardware.host().isa.name, hardware.runnable()[0].name
    if ours != best or ours not in _FASTER_ON:
        return f"Recurra's int8 ({ours}) is not known to be faster than ONNX Runtime's ({best})"
    if hidden_size > _LARGEST_UNASKED and weight_dtype != "int8":
        return (
            "an int8 node of this size gains little and starts slowly; weight_dtype='int8' takes it"
        )
    return None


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
        result[name] = turned = np.empty(matrix.swapaxes(1, 2).shape, np.float32)
        for start in range(0, matrix.shape[1], _BAND):
            band = slice(start, start + _BAND)
            turned[..., band] = matrix[:, band].swapaxes(1, 2)
        turned -= zero
        turned *= scale
    return result
