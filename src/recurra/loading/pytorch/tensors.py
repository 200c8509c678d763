"""A pickled PyTorch tensor as a NumPy array: a strided view of a storage's bytes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

from recurra.base.checks import Array
from recurra.base.limits import require_memory
from recurra.loading.errors import Refusal, blaming
from recurra.loading.pytorch.pickles import Call

_STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt32": "int32",
}
_STRIDED = {f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")}
_WRAPPERS = {  # whose first argument is the tensor
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch.nn.parameter.Parameter",
}
_SUBCLASSES = {"torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"}
_UNREADABLE = {
    "torch._utils._rebuild_meta_tensor_no_storage": "on meta, with no data",
    "torch._utils._rebuild_sparse_tensor": "sparse",
    "torch._utils._rebuild_qtensor": "quantized",
}


@dataclass(frozen=True)
class Storage:
    key: str
    dtype: str  # NumPy's name for it
    start: int  # in elements; before PyTorch 0.4 a storage could be a view of another
    content: Callable[[str], bytes] = field(compare=False)  # by key
    big_endian: bool

    @staticmethod
    def dtype_of(kind: Call) -> str:
        """The type of a class's elements. Untyped storages count bytes, as quantized ones do."""
        return _STORAGE_TYPES.get(kind.name.rpartition(".")[2].removesuffix("Storage"), "uint8")


def is_tensor(value: Any) -> bool:
    return isinstance(value, Call) and (
        value.name.startswith("torch._utils._rebuild_") or value.name in _WRAPPERS | _SUBCLASSES
    )


def array_of(name: str, tensor: Call) -> Array:
    tensor = _unwrapped(tensor)
    if tensor.name not in _STRIDED:
        kind = _UNREADABLE.get(tensor.name, f"made by {tensor.name!r}")
        raise ValueError(f"the tensor {name!r} is {kind}; expected dense floating-point data")
    with blaming(f"its tensor {name!r} is truncated or damaged"):
        storage, offset, shape, strides, *rest = tensor.arguments
        if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
            raise ValueError("its sizes are not whole numbers")
        typed = tensor.name.endswith("_v3")
        kind = rest[2].name.removeprefix("torch.") if typed else storage.dtype
        if not kind.startswith(("float", "bfloat")):
            raise Refusal(f"the tensor {name!r} has type {kind!r}; expected floating-point data")
        dtype = np.dtype(getattr(ml_dtypes, kind, kind))
        size = dtype.itemsize
        content, steps = storage.content(storage.key), [size * stride for stride in strides]
        # NumPy refuses a view that leaves the buffer.
        view = np.ndarray(shape, dtype, content, size * (storage.start + offset), steps)
        # A tensor with a stride of 0 can declare any size.
        require_memory(f"{name!r}, of shape {view.shape},", max(size, 4) * math.prod(view.shape))
        array = view.byteswap() if storage.big_endian else view
        array = array.astype(np.float32) if size < 4 else array
        flags = rest[-1] if len(rest) > 2 + typed else {}
        return -array if flags.get("neg") else array


def _unwrapped(tensor: Call) -> Call:
    """The plain tensor within a parameter, or within an instance of a subclass."""
    while True:  # a call's arguments are older than it, so this ends
        match tensor.arguments:
            case [Call() as inner, *_] if tensor.name in _WRAPPERS:
                tensor = inner
            case [Call(function), _, tuple(arguments), *_] if tensor.name in _SUBCLASSES:
                tensor = Call(function, arguments)
            case _:
                return tensor
