"""Code that gets a running node's tensors from ONNX Runtime, and refuses those that do not fit."""

from collections.abc import Sequence

from recurra.jit.flow import table, when
from recurra.jit.ir import (
    I8,
    I32,
    I64,
    PTR,
    VOID,
    IrValue,
    Pointer,
    const,
    instruction,
    stack,
    statement,
)
from recurra.jit.ir import call as invoke
from recurra.onnx.runtime import capi
from recurra.onnx.runtime.capi import ApiFunction

ANY = -1  # as an expected size
_MESSAGE_BYTES = 256


class KernelContext:
    """Emits calls on an `OrtKernelContext`. A failure returns its status from the function."""

    def __init__(self, api: Pointer, format: IrValue, context: IrValue) -> None:
        self.api, self.format, self.context = api, format, context
        self.message = stack(I8, _MESSAGE_BYTES)

    def input(
        self,
        index: IrValue | int,
        name: IrValue,
        type: IrValue | int,
        expected: Sequence[IrValue | int],
    ) -> tuple[Pointer, list[IrValue]]:
        """An input's data and sizes, once its type and shape are checked."""
        value = self._get(ApiFunction.KernelContext_GetInput, self.context, index)
        self.refuse(value.equals(0), "%s is missing", name)
        info = self._get(ApiFunction.GetTensorTypeAndShape, value)
        found, rank, sizes = stack(I32, 1), stack(I64, 1), stack(I64, len(expected))
        self._call(ApiFunction.GetTensorElementType, info, found)
        self._call(ApiFunction.GetDimensionsCount, info, rank)
        self._call(ApiFunction.GetDimensions, info, sizes, len(expected))
        invoke(VOID, self.api[ApiFunction.ReleaseTensorTypeAndShapeInfo], info)
        actual = found[0].convert("zext", I64)
        self.refuse(
            actual.differs(type), "%s has ONNX type %lld; expected %lld", name, actual, type
        )
        problem = "%s has %lld axes; expected %lld"
        self.refuse(rank[0].differs(len(expected)), problem, name, rank[0], len(expected))
        for axis, size in enumerate(expected):
            if size is not ANY:
                problem = "%s has size %lld along axis %lld; expected %lld"
                self.refuse(sizes[axis].differs(size), problem, name, sizes[axis], axis, size)
        data = self._get(ApiFunction.GetTensorMutableData, value)
        return data, [sizes[axis] for axis in range(len(expected))]

    def output(self, index: IrValue | int, sizes: Sequence[IrValue]) -> Pointer:
        shape = stack(I64, len(sizes))
        for axis, size in enumerate(sizes):
            shape[axis] = size
        value = self._get(
            ApiFunction.KernelContext_GetOutput, self.context, index, shape, len(sizes)
        )
        return self._get(ApiFunction.GetTensorMutableData, value)

    def refuse(self, condition: IrValue, template: str, *values: IrValue | int) -> None:
        with when(condition):
            arguments = [self.message, _MESSAGE_BYTES, c_string(template), *values]
            listed = ", ".join(f"i64 {a}" if isinstance(a, int) else str(a) for a in arguments)
            instruction(I32, f"call i32 (ptr, i64, ptr, ...) {self.format.name}({listed})")
            create = self.api[ApiFunction.CreateStatus]
            statement(f"ret {invoke(PTR, create, const(I32, capi.INVALID_ARGUMENT), self.message)}")

    def _call(self, function: ApiFunction, *arguments: IrValue | int) -> None:
        status = invoke(PTR, self.api[function], *arguments)
        with when(status.differs(0)):
            statement(f"ret {status}")

    def _get(self, function: ApiFunction, *arguments: IrValue | int) -> Pointer:
        self._call(function, *arguments, result := stack(PTR, 1))
        return Pointer(result[0])


def c_string(text: str) -> Pointer:
    data = text.encode()
    return table([int.from_bytes(data[k : k + 8], "little") for k in range(0, len(data) + 1, 8)])
