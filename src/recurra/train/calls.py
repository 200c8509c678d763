"""The forward run that keeps a tape, and the size of that tape."""

from __future__ import annotations

import secrets
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from recurra.base.checks import States, checked_lengths
from recurra.base.limits import checked_size
from recurra.net.arguments import checked_extent
from recurra.net.seqdata import SeqData
from recurra.stack.schedule import TAPE, Array
from recurra.stack.spec import Spec
from recurra.stack.weights import checked_weights
from recurra.train.tape import Tape, TapeBuffer
from recurra.train.trainer import checked_trainer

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
    trainer = checked_trainer(spec, frozen, recompute, backend, algorithm)
    signature = trainer.signature
    arrays = checked_weights(spec, weights, copy=False)
    binding = signature.check(x, state, lengths, reset, inputs, in_parts=False)
    extent = binding.axes.extent
    kept = TapeBuffer(trainer, extent, buffer)
    y = signature.output(binding, out)
    final = signature.final_state(binding, state_out)
    if workspace is not None:
        binding.use_workspace(workspace, trainer.workspace_size(extent))
    binding.check_apart("weights", arrays)
    if buffer is not None:
        kept.check_apart(binding.owned | binding.buffers | arrays)
    # Drawn last, so that a call that is refused leaves a generator as it was.
    binding.axes.extent = extent = extent._replace(seed=_checked_seed(spec, seed))

    kept.stamp()
    trainer.forward.run(extent, binding.buffers | {TAPE: kept.tape}, arrays)
    shared = [k for k, array in enumerate(state or ()) if np.ndim(array) < final[k].ndim]
    tape = Tape(binding, trainer, kept, arrays, shared)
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

    Without `lengths`, it is enough for any call of at most `steps` and `batch`. For a cell with
    axes, it is then enough only for such calls without lengths.
    """
    trainer = checked_trainer(spec, frozen, recompute, backend, algorithm)
    extent = checked_extent(steps, batch)
    if lengths is not None:
        lengths = checked_lengths(lengths, extent.batch, extent.steps)
        # No size depends on the offsets themselves, only on whether the rows are packed.
        offsets = np.empty(0, np.int64) if spec.layout == "packed" else None
        extent = extent._replace(lengths=lengths, offsets=offsets)
    return TapeBuffer.size(trainer, extent)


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
    trainer = checked_trainer(spec, frozen, recompute, backend, algorithm)
    return trainer.workspace_size(checked_extent(steps, batch))


def _checked_seed(spec: Spec, seed: int | np.random.Generator | None) -> int:
    if isinstance(seed, np.random.Generator):
        return int(seed.integers(_MAX_SEED, dtype=np.uint64, endpoint=True))
    if seed is not None:
        return checked_size("seed", seed, _MAX_SEED, least=0)
    # Calls that differ in nothing, not even a seed that no mask uses, can share one plan.
    random = spec.dropout or spec.input_dropout or spec.recurrent_dropout or spec.zoneout
    return secrets.randbits(64) if random else 0
