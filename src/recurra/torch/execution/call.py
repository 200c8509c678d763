"""One call of a layer, described once for every module below the layers.

    operands   x, the cell's further inputs, the weights, then all initial states or none
    results    y, the final states, then with `all_states` each state at every step

Per-step tensors are `[steps, batch, width]`, or `[total, width]` when packed. An input that is
fixed over a sequence is `[1, batch, width]`. Values with axes are flat here; see `shapes`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recurra.stack.schedule import Extent
from recurra.torch.execution.stack import Stack

AUXILIARY = 4  # the number of tensors in `LayerCall.auxiliary`


class LayerCall(NamedTuple):
    stack: Stack
    operands: Sequence[Tensor]
    lengths: Tensor | None = None  # [batch] integers
    batch_sizes: Tensor | None = None  # [steps], as in a PackedSequence
    reset: Tensor | None = None  # booleans, shaped like x without its last axis
    seed: Tensor | None = None  # one int64, for the masks of dropout
    extent: Extent | None = None  # set once the call is checked, if its tensors hold values

    @classmethod
    def from_tensors(cls, stack: Stack, tensors: Sequence[Tensor]) -> "LayerCall":
        """The inverse of `tensors`."""
        lengths, batch_sizes, reset, seed = tensors[:AUXILIARY]
        return cls(stack, tensors[AUXILIARY:], lengths, batch_sizes, reset, seed)

    @property
    def auxiliary(self) -> tuple[Tensor | None, ...]:
        """The tensors that have no gradient."""
        return self.lengths, self.batch_sizes, self.reset, self.seed

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """Every tensor in one flat tuple, as autograd and `torch.func` need them."""
        return *self.auxiliary, *self.operands

    @property
    def x(self) -> Tensor:
        return self.operands[0]

    @property
    def needs_gradients(self) -> bool:
        recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        return recording and any(t.requires_grad for t in self.operands)

    def split(self) -> tuple[Sequence[Tensor], ...]:
        """The per-step inputs, the weights and the initial states."""
        weights, states = self.stack.first_weight, self.stack.first_state
        return self.operands[:weights], self.operands[weights:states], self.operands[states:]

    def result_shapes(self, batch: int) -> list[tuple[int, ...]]:
        spec, passes, leading = self.stack.spec, self.stack.passes, tuple(self.x.shape)[:-1]
        shapes = [(*leading, spec.output_size)]
        if spec.output_len:
            kept = torch.sym_min(leading[0], spec.output_len)  # type: ignore[no-untyped-call]
            shapes = [(kept, *shapes[0][1:])]
        shapes += [(passes, batch, width) for width in spec.state_sizes]
        if self.stack.history:
            shapes += [(*leading, passes * width) for width in spec.state_sizes]
        return shapes
