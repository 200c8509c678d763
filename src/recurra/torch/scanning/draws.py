"""A step's random numbers, drawn ahead for all steps in just the order of the Python loop.

So one seed gives the same numbers whether or not the step is compiled.
"""

import ctypes
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.torch.scanning.operators import Operator

_UNIFORM = {"rand", "rand_like", "uniform_"}
_NORMAL = {"randn", "randn_like", "normal_"}
_NORMAL_BLOCK = 16  # PyTorch makes normal numbers in blocks of this many
_Twister = ctypes.c_char * (625 * 4)  # a Mersenne Twister's words, and its position among them
# The generator behind `random`'s functions. Its C object holds a twister, just past the header.
_PYTHONS: Any = random._inst
_PYTHONS_TWISTER = _Twister.from_address(id(_PYTHONS) + object.__basicsize__)


class Source(NamedTuple):
    """A call of a random operator whose parameters are the same at every step."""

    operator: Operator
    args: Any
    kwargs: Any
    drawn: Tensor

    @property
    def parameters(self) -> list[Any]:
        return [*self.args[self.operator.base.endswith(("_", "_like")) :], *self.kwargs.values()]

    def fill_at_once(self, block: Tensor) -> bool:
        """Fills many steps with one call, if that gives the numbers of a call for each step."""
        base, drawn = self.operator.base, self.drawn
        whole_blocks = base in _NORMAL and drawn.numel() % _NORMAL_BLOCK == 0
        dense = drawn.is_contiguous() and (
            not self.operator.written or self.args[0].is_contiguous()
        )
        if not ((base in _UNIFORM or whole_blocks) and dense):
            return False
        fill = block.uniform_ if base in _UNIFORM else block.normal_
        fill(
            *self.args[1:] if self.operator.written else (), generator=self.kwargs.get("generator")
        )
        return True


def foreign_state() -> object:
    """It changes at each draw from `random` or `numpy.random`, which cannot be made ahead.

    The generators' bytes are read in place: asking for their states would cost half a short call.
    """
    pythons = _PYTHONS_TWISTER.raw, _PYTHONS.gauss_next
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:
        return pythons, _Twister.from_address(bits.ctypes.state_address).raw
    return pythons, repr(bits.state)


def drawn_ahead(
    sources: Sequence[Source], recorded: Sequence[Sequence[Source]], count: int
) -> list[Tensor]:
    """Each source's numbers for `count` steps, beginning with those of the recorded steps."""
    done = len(recorded)
    blocks = [source.drawn.new_empty((count, *source.drawn.shape)) for source in sources]
    for t, step in enumerate(recorded):
        for block, source in zip(blocks, step, strict=True):
            block[t] = source.drawn
    if len(sources) == 1 and sources[0].fill_at_once(blocks[0][done:]):
        return blocks
    fillers = [_filler(source) for source in sources]
    for slices in zip(*(block[done:].unbind() for block in blocks), strict=True):
        for fill, target in zip(fillers, slices, strict=True):
            fill(target)
    return blocks


def _filler(source: Source) -> Callable[[Tensor], Any]:
    run, args, kwargs = source.operator.run, source.args, source.kwargs
    if not source.operator.written:
        return lambda target: target.copy_(run(*args, **kwargs))
    if args[0].is_contiguous():
        return lambda target: run(target, *args[1:], **kwargs)
    alike = args[0].new_empty_strided(args[0].shape, args[0].stride())
    return lambda target: target.copy_(run(alike, *args[1:], **kwargs))


def spelled_out(
    name: str, args: Any, kwargs: Any, is_tracked: Callable[[Tensor], bool]
) -> Callable[[], Any] | None:
    """For an operator whose parameters may vary: the same numbers, from a draw with fixed ones."""
    generator = kwargs.get("generator")
    if name == "native_dropout.default":
        return lambda: _dropout(*args)
    if not any(isinstance(a, Tensor) and is_tracked(a) for a in args):
        return None
    if name == "bernoulli.default":
        return lambda: _bernoulli(args[0], args[0], generator)
    if name == "bernoulli_.Tensor":
        return lambda: args[0].copy_(_bernoulli(args[0], args[1], generator))
    if name == "multinomial.default":
        return lambda: _multinomial(generator, *args)
    if name in ("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor"):
        return lambda: _normal(generator, *args)
    return None


def _require(condition: Tensor, message: str) -> None:
    torch.ops.aten._assert_async.msg(condition._is_all_true(), message)


def _dropout(x: Tensor, p: float, training: bool | None) -> tuple[Tensor, Tensor]:
    if training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _bernoulli(like: Tensor, p: Tensor, generator: Any) -> Tensor:
    _require((p >= 0) & (p <= 1), "bernoulli needs probabilities between 0 and 1")
    return (p.new_empty(like.shape).uniform_(generator=generator) < p).to(like.dtype)


def _multinomial(generator: Any, weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    _require((weights >= 0) & (weights < torch.inf), "multinomial needs finite weights >= 0")
    _require(weights.sum(-1) > 0, "multinomial needs weights with a sum above 0")
    if replacement and count > 1:
        totals = weights.cumsum(-1)
        marks = torch.empty(*weights.shape[:-1], count, dtype=torch.float64, device=weights.device)
        marks = marks.uniform_(generator=generator).to(weights.dtype)
        return torch.searchsorted(totals / totals[..., -1:], marks)
    # Exponential clocks race, each at the rate of its weight.
    speeds = weights / torch.empty_like(weights).exponential_(generator=generator)
    return speeds.argmax(-1, keepdim=True) if count == 1 else speeds.topk(count).indices


@torch.no_grad()
def _normal(generator: Any, mean: Any, std: Any = 1.0) -> Tensor:
    if isinstance(std, Tensor):
        _require(std >= 0, "normal needs std >= 0")
    like = torch.add(mean, std) if isinstance(mean, Tensor) else std
    drawn: Tensor = like.new_empty(like.shape).normal_(generator=generator) * std + mean
    return drawn
