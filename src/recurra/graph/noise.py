"""Dropout and zoneout as rewrites of a trace, and the counter-based random numbers behind them.

A draw depends only on the seed, the pass, the row, the step and the unit. So the backward pass
makes the same mask again, and no mask depends on threads or on the back end.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from recurra.graph.nodes import Noise, OpNode, apply, ordered, substitute
from recurra.graph.operations import Op
from recurra.graph.trace import Trace, TraceError, X

_BETWEEN_LAYERS, _INPUT, _RECURRENT, _ZONEOUT = range(4)
RANDOM_BITS = 24


def mix(bits: Any) -> Any:
    """Chris Wellons's `lowbias32` hash, on any type that acts as 32-bit unsigned integers."""
    bits = (bits ^ (bits >> 16)) * 0x7FEB352D
    bits = (bits ^ (bits >> 15)) * 0x846CA68B
    return bits ^ (bits >> 16)


def row_key(noise: Noise, seed: Sequence[Any], layer: Any, index: Any, row: Any, step: Any) -> Any:
    """`seed` is the low and the high half of the seed, and `index` the pass's row in the state."""
    # The seed is mixed first, or one seed's streams would be the next seed's, shifted by one.
    key = mix(mix(mix(seed[0] + 0x9E3779B9) ^ seed[1]) + noise.stream)
    key = mix(mix(key + (index if noise.per_direction else layer)) + row)
    return mix(key + step) if noise.per_step else key


def random_integer(key: Any, unit: Any) -> Any:
    """The draw for one unit of a row: over `2 ** RANDOM_BITS` it is uniform in [0, 1)."""
    return mix(mix(unit + 0x9E3779B9) ^ key) >> (32 - RANDOM_BITS)


def scalars(dropouts: Mapping[str, float], zoneout: Sequence[float]) -> dict[str, float]:
    """The numbers that the rewritten traces name. `dropouts` has the rates by a Spec's names.

    They are no constants of the graph, so that a rate can change in training without a compile.
    """
    numbers = dict(dropouts)
    numbers |= {f"{name}_scale": 1 / ((1 - rate) or 1) for name, rate in dropouts.items()}
    for k, rate in enumerate(zoneout):
        numbers |= {f"zoneout{k}": rate, f"zoneout{k}_rest": 1 - rate}
    return numbers


def _scalar(name: str, like: OpNode) -> OpNode:
    return OpNode(Op.SCALAR, like.shape, attr=name)


def _hit(like: OpNode, noise: Noise, rate: str) -> OpNode:
    return apply(Op.LESS, OpNode(Op.NOISE, like.shape, attr=noise), _scalar(rate, like))


def _dropped(value: OpNode, noise: Noise, rate: str) -> OpNode:
    return value * apply(Op.WHERE, _hit(value, noise, rate), 0, _scalar(f"{rate}_scale", value))


def _rewritten(trace: Trace, new: dict[OpNode, OpNode]) -> Trace:
    carries = tuple(carry._replace(new=new[carry.new]) for carry in trace.carries)
    others = tuple(new[other] for other in trace.others)
    return replace(trace, carries=carries, output=new[trace.output], others=others)


def with_input_dropout(
    trace: Trace, per_step: float, per_sequence: float, shared: bool = True
) -> Trace:
    """`shared` says that both directions read the same x, and so see the same per-step mask."""
    masked = {}
    for node in ordered(trace.roots):
        if node.op is Op.INPUT and node.attr.name == X:
            value = node
            if per_step:
                value = _dropped(value, Noise(_BETWEEN_LAYERS, True, not shared), "dropout")
            if per_sequence:
                value = _dropped(value, Noise(_INPUT, False, True), "input_dropout")
            masked[node] = value
    return _rewritten(trace, substitute(trace.roots, masked))


def with_recurrent_dropout(trace: Trace, rate: float) -> Trace:
    """Masks the first state where products read it, and leaves its other uses alone."""
    if not rate:
        return trace
    state = trace.carries[0].leaf
    plain = {state: state}
    masked = {state: _dropped(state, Noise(_RECURRENT, False, True), "recurrent_dropout")}
    for node in ordered(trace.roots, {state}):
        masked[node] = node.on(masked[a] for a in node.args)
        plain[node] = node.on(plain[a] for a in node.args)
        if node.op is Op.PRODUCT:
            plain[node] = masked[node]
    if all(plain[root] is root for root in trace.roots):
        raise TraceError("recurrent_dropout needs a cell that applies p.linear to its first state")
    return _rewritten(trace, plain)


def with_zoneout(trace: Trace, rates: Sequence[float], training: bool) -> Trace:
    """Each unit keeps its old value with the given chance; outside training, in expectation."""
    carries, outputs = [], [trace.output, *trace.others]
    arrays = {state.name: state.initial for state in trace.arrays}
    for k, (carry, rate) in enumerate(zip(trace.carries, rates, strict=True)):
        new = carry.new
        if rate and training:
            kept = _hit(new, Noise(_ZONEOUT + k, True, True), f"zoneout{k}")
            new = apply(Op.WHERE, kept, carry.leaf, new)
        elif rate:
            new = carry.leaf * _scalar(f"zoneout{k}", new) + new * _scalar(f"zoneout{k}_rest", new)
            initial = np.asarray(arrays.get(carry.leaf.attr.name, carry.initial))
            for end in np.unique(initial[np.isinf(initial)]):  # an average would never leave it
                new = apply(Op.WHERE, apply(Op.EQUAL, carry.leaf, end), carry.new, new)
        outputs = [new if output is carry.new else output for output in outputs]
        carries.append(carry._replace(new=new))
    return replace(trace, carries=tuple(carries), output=outputs[0], others=tuple(outputs[1:]))
