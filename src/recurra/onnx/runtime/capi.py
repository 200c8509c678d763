"""The part of ONNX Runtime's C interface that is used here. Its tables only ever grow."""

import ctypes
import enum
import os
from collections.abc import Sequence
from typing import Any

VERSION = 17  # the first with KernelContext_ParallelFor
INVALID_ARGUMENT, RUNTIME_EXCEPTION = 2, 6  # error codes
REQUIRED, VARIADIC = 0, 2  # kinds of inputs and outputs


class ApiFunction(enum.IntEnum):
    """Indices into `OrtApi`. Arguments are one word each; all but `Release...` give a status."""

    CreateStatus = 0
    GetErrorMessage = 2
    CreateCustomOpDomain = 26
    CustomOpDomain_Add = 27
    AddCustomOpDomain = 28
    GetTensorMutableData = 51
    CreateTensorTypeAndShapeInfo = 57
    SetTensorElementType = 58
    SetDimensions = 59
    GetTensorElementType = 60
    GetDimensionsCount = 61
    GetDimensions = 62
    GetSymbolicDimensions = 63
    GetTensorTypeAndShape = 65
    KernelInfoGetAttribute_int64 = 86
    KernelContext_GetInput = 90
    KernelContext_GetOutput = 91
    ReleaseStatus = 93
    ReleaseTensorTypeAndShapeInfo = 99
    KernelInfoGetConstantInput_tensor = 249
    ShapeInferContext_GetInputTypeShape = 268
    ShapeInferContext_GetAttribute = 269
    ShapeInferContext_SetOutputTypeShape = 270
    SetSymbolicDimensions = 271
    ReadOpAttr = 272
    KernelContext_ParallelFor = 274


class CustomOp(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32),
        *(
            (name, ctypes.c_void_p)
            for name in (
                "CreateKernel",
                "GetName",
                "GetExecutionProviderType",
                "GetInputType",
                "GetInputTypeCount",
                "GetOutputType",
                "GetOutputTypeCount",
                "KernelCompute",
                "KernelDestroy",
                "GetInputCharacteristic",
                "GetOutputCharacteristic",
                "GetInputMemoryType",
                "GetVariadicInputMinArity",
                "GetVariadicInputHomogeneity",
                "GetVariadicOutputMinArity",
                "GetVariadicOutputHomogeneity",
                "CreateKernelV2",
                "KernelComputeV2",
                "InferOutputShapeFn",
                "GetStartVersion",
                "GetEndVersion",
            )
        ),
    )


def prototype(arguments: int) -> Any:
    """The type of a C function that takes so many words, and gives one."""
    return ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * arguments)


class Api:
    def __init__(self, base: int) -> None:
        """`base` is the address of an `OrtApiBase`."""
        self.address: int = prototype(1)(ctypes.c_size_t.from_address(base).value)(VERSION)
        self._table = ctypes.cast(self.address, ctypes.POINTER(ctypes.c_size_t))

    def raw(self, function: ApiFunction, *arguments: Any) -> Any:
        return prototype(len(arguments))(self._table[function])(*arguments)

    def call(self, function: ApiFunction, *arguments: Any) -> None:
        if status := self.raw(function, *arguments):
            message = ctypes.string_at(self.raw(ApiFunction.GetErrorMessage, status))
            self.raw(ApiFunction.ReleaseStatus, status)
            raise RuntimeError(f"{function.name}: {message.decode(errors='replace')}")

    def get(self, function: ApiFunction, *arguments: Any) -> int:
        """Calls a function whose last argument points to its result, and returns that."""
        self.call(function, *arguments, ctypes.byref(result := ctypes.c_size_t()))
        return result.value

    def dimensions(self, info: int) -> list[int]:
        sizes = (ctypes.c_int64 * self.get(ApiFunction.GetDimensionsCount, info))()
        self.call(ApiFunction.GetDimensions, info, sizes, len(sizes))
        return list(sizes)

    def shape(self, info: int) -> list[int | str]:
        """A size that is not known is given by its name, which may be empty."""
        names = (ctypes.c_char_p * len(sizes := self.dimensions(info)))()
        self.call(ApiFunction.GetSymbolicDimensions, info, names, len(sizes))
        pairs = zip(sizes, names, strict=True)
        return [size if size >= 0 else os.fsdecode(name or b"") for size, name in pairs]

    def new_info(self, element_type: int, shape: Sequence[int | str]) -> int:
        """A new `OrtTensorTypeAndShapeInfo`, which the caller releases."""
        info, rank = self.get(ApiFunction.CreateTensorTypeAndShapeInfo), len(shape)
        sizes = [-1 if isinstance(size, str) else size for size in shape]
        names = [os.fsencode(size) if isinstance(size, str) else b"" for size in shape]
        self.call(ApiFunction.SetTensorElementType, info, element_type)
        self.call(ApiFunction.SetDimensions, info, (ctypes.c_int64 * rank)(*sizes), rank)
        self.call(ApiFunction.SetSymbolicDimensions, info, (ctypes.c_char_p * rank)(*names), rank)
        return info
