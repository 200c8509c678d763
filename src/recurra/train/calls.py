"""The forward run that keeps a tape, and the size of that tape."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import ArrayLike

from recurra.arguments import Signature, State, checked_lengths, checked_weights
from recurra.graph.step import Y
from recurra.limits import checked_size
from recurra.schedule import RESET, Array, Extent
from recurra.spec import Spec
from recurra.train import memory
from recurra.train.spans import Spans
from recurra.train.tape import Tape
from recurra.train.wanted import Wanted, checked_wanted
from recurra.train.whole import Whole

_MAX_COUNT = (1 << 63) - 1
_MAX_SEED = (1 << 64) - 1


def forward(
    spec: Spec,
    weights: Mapping[str, ArrayLike],
    x: ArrayLike,
    state: State | None = None,
    *,
    lengths: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    seed: int | None = None,
    frozen: Collection[str] = (),
    recompute: int | None = None,
    buffer: Array | None = None,
    backend: str = "auto",
) -> tuple[Array, State, Tape]:
    """The output and final state, as from a `Net` but with dropout on, and a tape.

    The tape reads `weights` again, so update them only after the backward steps.

    seed       fixes the dropout masks; None draws new ones
    frozen     gradients to skip: "x", "state", "inputs", "weights", or names of weights
    recompute  tape only this many steps at a time, at the cost of a second forward run
    buffer     a flat array of at least `tape_size` elements, for the tape to live in
    """
    wanted = checked_wanted(spec, frozen)
    signature = Signature(spec)
    arrays = checked_weights(spec, weights, copy=False)
    call, buffers = signature.check(x, state, lengths, reset, inputs)
    call = call._replace(extent=call.extent._replace(seed=_checked_seed(spec, seed)))

    method = _method(wanted, backend, _checked_recompute(recompute))
    kept = memory.Memory(method.kept_shapes(call.extent), spec.dtype, buffer)
    if buffer is not None:
        kept.check_apart(buffers | arrays)
    y = call.result("the output", spec.output_size)
    buffers[Y] = call.time_major(y)
    final = call.new_state(signature.final_ports, buffers)

    kept.stamp()
    method.forward(call.extent, buffers, kept.arrays, arrays)
    kept.seal(method.header_size)
    return y, final, Tape(call, wanted, method, kept, arrays, buffers.get(RESET))


def tape_size(
    spec: Spec,
    steps: int,
    batch: int,
    *,
    lengths: ArrayLike | None = None,
    frozen: Collection[str] = (),
    recompute: int | None = None,
    backend: str = "auto",
) -> int:
    """The elements, of the spec's dtype, that `forward` keeps for the backward steps.

    Without `lengths`, it is enough for any call of at most `steps` and `batch`.
    """
    wanted = checked_wanted(spec, frozen)
    steps = checked_size("steps", steps, _MAX_COUNT, least=0)
    extent = Extent(steps, checked_size("batch", batch, _MAX_COUNT, least=0))
    if lengths is not None:
        lengths = checked_lengths(lengths, extent.batch, steps)
        # No size depends on the offsets themselves, only on whether the rows are packed.
        offsets = np.empty(0, np.int64) if spec.layout == "packed" else None
        extent = extent._replace(lengths=lengths, offsets=offsets)
    return memory.size(_method(wanted, backend, _checked_recompute(recompute)).kept_shapes(extent))


def _checked_seed(spec: Spec, seed: int | None) -> int:
    if seed is not None:
        return checked_size("seed", seed, _MAX_SEED, least=0)
    # Calls that differ in nothing, not even a seed that no mask uses, can share one plan.
    random = spec.dropout or spec.input_dropout or spec.recurrent_dropout or spec.zoneout
    return secrets.randbits(64) if random else 0


def _checked_recompute(recompute: int | None) -> int | None:
    return None if recompute is None else checked_size("recompute", recompute, _MAX_COUNT)


@functools.lru_cache(maxsize=256)
def _method(wanted: Wanted, backend: str, recompute: int | None) -> Whole | Spans:
    return Whole(wanted, backend) if recompute is None else Spans(wanted, backend, recompute)
