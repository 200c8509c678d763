"""The forward run that keeps a tape, and the size of that tape."""

from __future__ import annotations

import functools
import secrets
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from recurra.base.checks import MAX_COUNT, States, checked_lengths
from recurra.base.limits import checked_size
from recurra.net.arguments import checked_extent
from recurra.net.seqdata import SeqData
from recurra.stack.schedule import Array
from recurra.stack.spec import Spec
from recurra.stack.weights import checked_weights
from recurra.train import memory
from recurra.train.spans import Spans
from recurra.train.tape import Tape
from recurra.train.wanted import Wanted, checked_wanted
from recurra.train.whole import Whole

_MAX_SEED = (1 << 64) - 1


def forward(
    spec: Spec,
    weights: Mapping[str, ArrayLike],
    x: ArrayLike | SeqData,
    state: States | None = None,
    *,
    lengths: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike | SeqData] | None = None,
    seed: int | np.random.Generator | None = None,
    frozen: Collection[str] = (),
    recompute: int | None = None,
    buffer: Array | None = None,
    out: Array | SeqData | None = None,
    state_out: States | None = None,
    workspace: Array | None = None,
    backend: str = "auto",
    algorithm: str = "auto",
) -> tuple[Any, States, Tape]:
    """The output and final state, as from a `Net` but with dropout on, and a tape.

    The tape reads `weights` again, so update them only after the backward steps.

    seed       fixes the dropout masks; a generator gives the next ones, and None new ones
    frozen     gradients to skip: "x", "state", "inputs", "weights", or names of weights
    recompute  tape only this many steps at a time, at the cost of a second forward run
    buffer     a flat array of at least `tape_size` elements, for the tape to live in
    workspace  a flat uint8 array of at least `workspace_size` bytes, for this call alone
    """
    wanted = checked_wanted(spec, frozen)
    signature = wanted.signature
    arrays = checked_weights(spec, weights, copy=False)
    binding = signature.check(x, state, lengths, reset, inputs, in_parts=False)
    extent = binding.axes.extent
    method = _method(wanted, backend, algorithm, _checked_recompute(recompute))
    kept = memory.Memory(method.kept_shapes(extent), spec.compute_dtype, buffer)
    y = signature.output(binding, out)
    final = signature.final_state(binding, state_out)
    if workspace is not None:
        binding.use_workspace(workspace, method.workspace_size(extent))
    binding.check_apart("weights", arrays)
    if buffer is not None:
        kept.check_apart(binding.owned | binding.buffers | arrays)
    # Drawn last, so that a call that is refused leaves a generator as it was.
    binding.axes.extent = extent = extent._replace(seed=_checked_seed(spec, seed))

    kept.stamp()
    method.forward(extent, binding.buffers, kept.arrays, arrays)
    kept.seal(method.header_size)
    shared = [k for k, array in enumerate(state or ()) if np.ndim(array) < final[k].ndim]
    tape = Tape(binding, wanted, method, kept, arrays, shared)
    return signature.finished(binding, y, out), final, tape


def tape_size(
    spec: Spec,
    steps: int,
    batch: int,
    *,
    lengths: ArrayLike | None = None,
    frozen: Collection[str] = (),
    recompute: int | None = None,
    backend: str = "auto",
    algorithm: str = "auto",
) -> int:
    """The elements, of the spec's compute type, that `forward` keeps for the backward steps.

    Without `lengths`, it is enough for any call of at most `steps` and `batch`.
    """
    wanted = checked_wanted(spec, frozen)
    extent = checked_extent(steps, batch)
    if lengths is not None:
        lengths = checked_lengths(lengths, extent.batch, extent.steps)
        # No size depends on the offsets themselves, only on whether the rows are packed.
        offsets = np.empty(0, np.int64) if spec.layout == "packed" else None
        extent = extent._replace(lengths=lengths, offsets=offsets)
    method = _method(wanted, backend, algorithm, _checked_recompute(recompute))
    return memory.size(method.kept_shapes(extent))


def workspace_size(
    spec: Spec,
    steps: int,
    batch: int,
    *,
    frozen: Collection[str] = (),
    recompute: int | None = None,
    backend: str = "auto",
    algorithm: str = "auto",
) -> int:
    """The bytes of `workspace` for any of the three steps, on at most `steps` and `batch`."""
    method = _method(
        checked_wanted(spec, frozen), backend, algorithm, _checked_recompute(recompute)
    )
    return method.workspace_size(checked_extent(steps, batch))


def _checked_seed(spec: Spec, seed: int | np.random.Generator | None) -> int:
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(_MAX_SEED, dtype=np.uint64, endpoint=True))
    if seed is not None:
        return checked_size("seed", seed, _MAX_SEED, least=0)
    # Calls that differ in nothing, not even a seed that no mask uses, can share one plan.
    random = spec.dropout or spec.input_dropout or spec.recurrent_dropout or spec.zoneout
    return secrets.randbits(64) if random else 0


def _checked_recompute(recompute: int | None) -> int | None:
    return None if recompute is None else checked_size("recompute", recompute, MAX_COUNT)


@functools.lru_cache(maxsize=256)
def _method(wanted: Wanted, backend: str, algorithm: str, recompute: int | None) -> Whole | Spans:
    if recompute is None:
        return Whole(wanted, backend, algorithm)
    return Spans(wanted, backend, algorithm, recompute)
