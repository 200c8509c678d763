"""Measures the error, size and speed of each weight precision on the caller's own data."""

import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from recurra.base.checks import States, check_type
from recurra.base.limits import checked_choice
from recurra.base.timing import in_turns
from recurra.net.net import Net
from recurra.net.seqdata import SeqData
from recurra.stack import weight_dtypes
from recurra.stack.schedule import Array
from recurra.stack.spec import WEIGHT_DTYPES, has_axes

__all__ = ["Comparison", "Result", "compare"]
_HEADS = ["weights", "largest error", "relative error", "least cosine", "size", "time", "speed-up"]


@dataclass(frozen=True)
class Result:
    """One precision. Errors are those of the output, against the same call in float32."""

    largest_error: float
    relative_error: float  # the norm of all errors over the norm of all outputs
    least_cosine: float  # of one step's output in one row
    bytes: int  # of the weights, as they are saved
    seconds: float  # for one call


@dataclass(frozen=True)
class Comparison:
    """`print` gives a table."""

    results: Mapping[str, Result]  # by weight_dtype, after "float32"
    refused: Mapping[str, str]  # why each that is absent cannot hold these weights

    def __str__(self) -> str:
        base = self.results["float32"]
        rows = [_HEADS]
        for name, result in self.results.items():
            errors = f"{result.largest_error:.1e}", f"{result.relative_error:.1e}"
            costs = f"{result.bytes / 1e3:,.1f} kB", f"{result.seconds * 1e3:,.3f} ms"
            gain = f"{base.seconds / result.seconds:.2f}x"
            rows.append([name, *errors, f"{result.least_cosine:.6f}", *costs, gain])
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = ["  ".join([r[0].ljust(first), *map(str.rjust, r[1:], widths)]) for r in rows]
        return "\n".join([*lines, *(f"{n} is left out: {why}" for n, why in self.refused.items())])


def compare(
    net: Net,
    x: ArrayLike | SeqData,
    state: States | None = None,
    *,
    lengths: ArrayLike | None = None,
    reset: ArrayLike | None = None,
    inputs: Mapping[str, ArrayLike] | None = None,
    weight_dtypes: Sequence[str] = WEIGHT_DTYPES,
    seconds: float = 0.2,
) -> Comparison:
    """Runs the call `net(x, ...)` in float32 and with each `weight_dtype`, for `seconds` each."""
    _check(net, weight_dtypes, seconds)
    spec = replace(net.spec, fill=0.0)  # so that padding counts in no error
    nets, refused = {"float32": Net(spec, net.weights)}, {}
    for name in weight_dtypes:
        try:
            nets[name] = Net(replace(spec, weight_dtype=name), net.weights)
        except ValueError as error:
            refused[name] = str(error)
    arguments = {"lengths": lengths, "reset": reset, "inputs": inputs}
    calls: dict[str, Callable[[], Any]] = {
        name: partial(one, x, state, **arguments) for name, one in nets.items()
    }
    expected = _output(calls["float32"])
    if not expected.size:
        raise ValueError(f"there is no output to compare: it has shape {expected.shape}")
    if not np.isfinite(expected).all():
        raise ValueError("the float32 output holds NaN or infinity, so errors cannot be measured")
    errors = {name: _errors(_output(call), expected) for name, call in calls.items()}
    times = in_turns(calls, seconds, rest=0)
    return Comparison({n: Result(*errors[n], _size(nets[n]), times[n]) for n in nets}, refused)


def _check(net: Net, weight_dtypes: Sequence[str], seconds: float) -> None:
    check_type("net", net, Net)
    if net.spec.weight_dtype is not None:
        raise ValueError(
            f"the net's weights are rounded to {net.spec.weight_dtype} already; "
            "compare needs the float32 net"
        )
    if has_axes(net.spec):
        raise ValueError("reduced-precision weights are not implemented for a cell with axes")
    if net.spec.compute_dtype != "float32":
        raise ValueError(
            "reduced-precision weights need float32 arithmetic: give the net dtype='float32'"
        )
    if isinstance(weight_dtypes, str) or not isinstance(weight_dtypes, Collection):
        raise TypeError(
            f"weight_dtypes must be a sequence, such as ['int8']; got {weight_dtypes!r}"
        )
    for name in weight_dtypes:
        checked_choice("each of weight_dtypes", name, WEIGHT_DTYPES)
    if not isinstance(seconds, numbers.Real) or not 0 <= seconds < math.inf:
        raise ValueError(f"seconds must be a finite number, at least 0; got {seconds!r}")


def _output(call: Callable[[], Any]) -> Array:
    y = call()[0]
    return np.asarray(y.to_packed().data if isinstance(y, SeqData) else y, np.float64)


def _errors(found: Array, expected: Array) -> tuple[float, float, float]:
    difference = found - expected
    norms, found_norms = np.linalg.norm(expected, axis=-1), np.linalg.norm(found, axis=-1)
    with np.errstate(all="ignore"):
        cosines = np.vecdot(found, expected) / np.maximum(norms * found_norms, 1e-300)
    relative = np.linalg.norm(difference) / (np.linalg.norm(norms) or 1)
    return float(abs(difference).max()), float(relative), float(cosines[norms > 0].min(initial=1))


def _size(net: Net) -> int:
    return sum(
        math.prod(s) * dtype.itemsize for s, dtype in weight_dtypes.stored_shapes(net.spec).values()
    )
