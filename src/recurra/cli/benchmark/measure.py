"""Checks every contender's result on one workload, and then times those that were right."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from recurra.backends.cpu.peak import measure_peak
from recurra.base.timing import SAMPLE, in_turns, median_seconds
from recurra.cli.benchmark import contenders
from recurra.cli.benchmark.job import BenchmarkJob, Run
from recurra.cli.benchmark.workloads import LSTM, Workload
from recurra.stack.schedule import Array

OURS, PLAIN = "recurra", "plain"

# The largest error allowed, as a share of the largest magnitude in the float64 result.
_OUR_TOLERANCE, _PEER_TOLERANCE = 2e-5, 1e-3
_WEIGHT_DTYPE_TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2, "int8": 5e-2}
_PEAK_SPANS = 9


@dataclass
class Measurement:
    workload: Workload
    operations: int | None
    seconds: dict[str, float] = field(default_factory=dict)  # a call, by contender
    errors: dict[str, float] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # why, by peer
    peak: float = math.inf  # float32 operations a second on all threads, while ours was timed
    rate: float = 0.0  # of our operations, at that time

    @property
    def ranked_peers(self) -> list[str]:
        peers = self.seconds.keys() & contenders.PEERS.keys()
        return sorted(peers, key=self.seconds.__getitem__)

    @property
    def share_of_peak(self) -> float | None:
        return self.rate / self.peak or None

    @property
    def ratio(self) -> float | None:
        peers = self.ranked_peers
        return self.seconds[peers[0]] / self.seconds[OURS] if peers else None


def measure(
    workload: Workload, peers: Collection[str], threads: int, seconds: float
) -> Measurement:
    """Each contender is timed for about `seconds`, in rounds that take turns with the others'."""
    ours, job = contenders.ours(workload), BenchmarkJob(workload, threads)
    result, runs = Measurement(workload, job.operations), {}

    def enter(name: str, run: Run, expected: list[Array], tolerance: float) -> None:
        tolerance = _WEIGHT_DTYPE_TOLERANCES.get(workload.weight_dtype or "", tolerance)
        if not (error := _error(_outcome(run), expected)) <= tolerance:
            raise RuntimeError(
                f"{name} is wrong on {workload.shape}: its error of {error:.1e} is over {tolerance}"
            )
        runs[name], result.errors[name] = run, error

    expected = _expected(job)
    enter(OURS, ours.prepare(job), expected, _OUR_TOLERANCE)
    if not workload.stock:
        plain = BenchmarkJob(replace(workload, cell=LSTM), threads)
        enter(PLAIN, ours.prepare(plain), _expected(plain), _OUR_TOLERANCE)
    for name in peers:
        if contenders.PEERS[name].takes(workload):
            try:
                enter(name, contenders.PEERS[name].prepare(job), expected, _PEER_TOLERANCE)
            except Exception as error:  # each library raises its own kinds
                result.left_out[name] = str(error) or repr(error)

    result.seconds = in_turns(runs, seconds)
    if job.operations:
        spans = [_against_peak(runs[OURS], job.operations, threads) for _ in range(_PEAK_SPANS)]
        result.rate, result.peak = sorted(spans, key=lambda s: s[0] / s[1])[_PEAK_SPANS // 2]
    return result


def _against_peak(run: Run, operations: int, threads: int) -> tuple[float, float]:
    """Our rate and the peak, measured back to back, since a shared core's speed keeps changing."""
    before, seconds = measure_peak(tries=2), median_seconds(run, SAMPLE, rest=0)
    return operations / seconds, max(before, measure_peak(tries=2)) * threads


def _expected(job: BenchmarkJob) -> list[Array]:
    return _outcome(contenders.truth(job.workload).prepare(job))


def _outcome(run: Run) -> list[Array]:
    """The second call's result, which shows a carried state and an optimiser's update."""
    run()
    return [np.asarray(value).astype(np.float64).ravel() for value in run()]


def _error(outcome: list[Array], expected: list[Array]) -> float:
    shares = [
        np.abs(got - wanted).max() / (np.abs(wanted).max() or 1)
        for got, wanted in zip(outcome, expected, strict=True)
    ]
    return float(np.max(shares))
