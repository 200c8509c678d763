"""The values of a recording's tracked tensors, while it is being translated."""

import torch

from recurra.graph.axes.shaped import Shaped
from recurra.graph.nodes import Shape
from recurra.torch.scanning.recording import Operand, Tracked, Unsupported
from recurra.torch.scanning.rules import Complex
from recurra.torch.scanning.storages import Layout, Storage
from recurra.torch.scanning.values import Value, concat, straight_through

INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8
_INEXACT = torch.float32, torch.float64, torch.complex64, torch.complex128


class Memory:
    """A complex tensor is held as PyTorch holds it: as a real one, with a last axis of 2."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[Storage, torch.dtype]] = {}

    def store(self, tensor: Tracked, value: Value | Complex) -> None:
        """Makes the tensor's storage."""
        storage = Storage(_layout(tensor), _as_real(value).shaped)
        self._storages[tensor.storage] = storage, tensor.dtype.to_real()

    def write(
        self, tensor: Tracked, value: Value | Complex, without_autograd: bool = False
    ) -> None:
        """Changes the tensor in place."""
        storage, layout, new = self._storage(tensor), _layout(tensor), _as_real(value)
        if without_autograd and not tensor.detached:  # its history stays what it was
            new = straight_through(new, Value(storage.read(layout)))
        elif tensor.detached and not without_autograd:
            storage.detach()  # its history starts here. The recorder refuses reads of the old one
        storage.write(layout, new.shaped)

    def read(self, tensor: Tracked) -> Value | Complex:
        content = self._storage(tensor).read(_layout(tensor))
        detaches = tensor.detached and tensor.dtype in _INEXACT
        value = typed(content.detach() if detaches else content, tensor.dtype)
        value = -value if tensor.negated else value
        if not tensor.dtype.is_complex:
            return value
        real, imag = (part.reshape(tensor.shape) for part in value.slices(-1))
        return Complex(real, -imag if tensor.conjugated else imag)

    def _storage(self, tensor: Tracked) -> Storage:
        if tensor.storage not in self._storages:
            raise Unsupported("uses an auxiliary result of an operator")
        storage, dtype = self._storages[tensor.storage]
        if dtype is not tensor.dtype.to_real():
            raise Unsupported("views a tensor as another dtype")
        return storage


def checked_shape(tensor: Tracked | Operand) -> Shape:
    if tensor.dtype not in (*_INEXACT, *INTEGERS, torch.bool):
        raise Unsupported(f"computes in {tensor.dtype}")
    if not all(tensor.shape):
        raise Unsupported("has an empty tensor")
    return tuple(tensor.shape)


def typed(value: Shaped, dtype: torch.dtype) -> Value:
    return Value(value, dtype is torch.bool, dtype not in _INEXACT)


def _layout(tensor: Tracked) -> Layout:
    shape = checked_shape(tensor)
    if tensor.dtype.is_complex:
        return Layout((*shape, 2), (*(2 * s for s in tensor.strides), 1), 2 * tensor.offset)
    return Layout(shape, tensor.strides, tensor.offset)


def _as_real(value: Value | Complex) -> Value:
    if isinstance(value, Complex):
        return concat([value.real.unsqueeze(-1), value.imag.unsqueeze(-1)], -1)
    return value
