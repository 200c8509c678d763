"""Keeps track of the tensors that a step uses while it is recorded, and of their aliases.

Tensors are tracked by their storage, so views need no record: each use gives its own strides.
"""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from recurra.torch.execution import context
from recurra.torch.scanning.operators import Operator
from recurra.torch.scanning.recording import Call, Event, Operand, Tracked, Unsupported
from recurra.torch.scanning.sites import users_site

storage_of = torch._C._storage_address  # type: ignore[attr-defined]


class Tracker:
    """Gives each tensor its name in a recording. `Recorder` adds the operators."""

    def __init__(self, training: bool, earlier: Iterable[int]) -> None:
        self.training = self._sees_histories = training
        self.refusal: Unsupported | None = None
        self.events: list[Event] = []
        self.operands: list[Tensor] = []
        self.storages: dict[int, int] = {}  # the number of each tracked one, by its address
        self.count = 0  # of storage numbers
        self.seen: list[Tensor] = []  # kept alive, so that no address is used twice
        self.written: set[int] = set()
        # Tensors that are read under another number than their storage's, by their ids.
        self.renamed: dict[int, int] = {}
        self._earlier = frozenset(earlier)  # the storages that the step before tracked
        self._made: dict[int, bool] = {}  # untracked storages of this step: is each still zero?
        self._resolved: set[int] = set()  # copies of conjugates, made out of autograd's sight
        self._fresh: dict[int, Tracked] = {}  # by their ids, the tensors that `track` was given
        self._operands: dict[Any, Operand] = {}
        self._owners: dict[int, Tensor] = {}  # the only alias of a storage that may be read

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or Unsupported(reason, users_site())

    def is_tracked(self, tensor: Tensor) -> bool:
        is_dense = tensor.layout is torch.strided and torch._C._has_storage(tensor)
        return is_dense and storage_of(tensor) in self.storages

    def number_of(self, tensor: Tensor) -> int | None:
        return self.storages.get(storage_of(tensor))

    def has_made(self, tensor: Tensor) -> bool:
        """Whether an untracked tensor was made in this step."""
        return storage_of(tensor) in self._made

    def new_number(self) -> int:
        self.count += 1
        return self.count - 1

    def track(self, tensor: Tensor) -> Tracked:
        """Starts to track a fresh tensor."""
        self.storages[storage_of(tensor)] = number = self.new_number()
        self.seen.append(tensor)
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        self._fresh[id(tensor)] = tracked = Tracked(number, *layout, tensor.dtype)
        return tracked

    def reference(self, tensor: Tensor) -> Any:
        """The `Tracked` or the `Operand` that stands for a tensor that is being read."""
        known = self._fresh.get(id(tensor))
        if known and not (
            self.renamed or self._owners or (self._sees_histories and not tensor.grad_fn)
        ):
            return known
        address = storage_of(tensor)
        if (number := self.storages.get(address)) is None:
            return self._operand(tensor, address)
        if self.renamed:
            number = self.renamed.get(id(tensor), number)
        detached = self._sees_histories and tensor.grad_fn is None and address not in self._resolved
        if (
            address in self._owners
            and not detached
            and root_of(tensor) is not self._owners[address]
        ):
            self.refuse("reads a tensor that it has changed through a detached alias")
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        return Tracked(number, *layout, tensor.dtype, detached, tensor.is_conj(), tensor.is_neg())

    def _operand(self, tensor: Tensor, address: int) -> Operand:
        if address in self._earlier:
            self.refuse("keeps a tensor from one step for the next, outside the carry")
        key: Any = id(tensor)
        if type(node := tensor.grad_fn).__name__ == "TBackward0":  # each nn.Linear call makes one
            key = node.next_functions[0], tensor.stride()  # type: ignore[union-attr]
        if key not in self._operands:
            number = len(self.operands)
            self._operands[key] = Operand(number, tensor.shape, tensor.stride(), tensor.dtype)
            self.operands.append(tensor)
            self.seen.append(tensor)
        return self._operands[key]

    def _before_untracked_write(self, operator: Operator, tensor: Tensor) -> None:
        if (address := storage_of(tensor)) not in self._made:
            self.refuse(f"changes a tensor from outside it, with {operator.base}")
            return
        self._made[address] = False
        self.written.add(address)
        for k, operand in enumerate(self.operands):
            if storage_of(operand) == address:
                self.operands[k] = self._snapshot(operand)
                self._operands = {key: o for key, o in self._operands.items() if o.number != k}

    def _snapshot(self, tensor: Tensor) -> Tensor:
        """A copy that passes gradients on, though the dispatcher has autograd off."""
        with context.autograd_restored() if self.training else contextlib.nullcontext():
            copy = tensor.clone()
        self._made[storage_of(copy)] = False
        return copy

    def _before_write(self, operator: Operator, tensor: Tensor) -> None:
        """Makes sure that the storage which tracked values are about to enter is tracked."""
        address, root = storage_of(tensor), root_of(tensor)
        self._fresh.pop(id(tensor), None)  # as an `out`, it may be resized
        if tensor.is_conj() or tensor.is_neg():
            self.refuse("writes to a conjugated view")
        self.written.add(address)
        if address not in self.storages:
            is_zero = self._made.get(address) and not root.requires_grad
            self._before_untracked_write(operator, tensor)
            if not self.refusal:
                name = "zeros_like.default" if is_zero else "clone.default"
                old = () if is_zero else (self.reference(self._snapshot(root)),)
                self.events.append(Call(name, old, (), (self.track(root),), False, False, None))
        elif self.renamed and any(
            id(other) in self.renamed and storage_of(other) == address for other in self.seen
        ):
            self.refuse("changes in place a tensor that an autograd.Function has passed through")

    def _has_other_history(self, tensor: Tensor) -> bool:
        """Whether it is a detached alias, such as `.data`, of a tensor that gets gradients."""
        if not self._sees_histories or tensor.grad_fn is not None:
            return False
        address = storage_of(tensor)
        return any(
            t.requires_grad and self.is_tracked(t) and storage_of(t) == address for t in self.seen
        )


def root_of(tensor: Tensor) -> Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base
