"""Times calls against each other, on a machine whose speed keeps changing."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

Call = Callable[[], object]
_ROUNDS = 5
_REST = 0.06  # seconds for another runtime's workers to stop spinning
_FEWEST_TURNS, _MOST_TURNS = 4, 16
_CLEAR_LEAD, _CLEAR_LOSS = 1.5, 10
SAMPLE = 2e-4  # seconds; shorter calls are timed several at once, to hide the clock's cost


def in_turns(calls: Mapping[str, Call], seconds: float, rest: float = _REST) -> dict[str, float]:
    """The time of each call. They take turns, so that a busy moment is fair to all."""
    rounds = [
        {name: median_seconds(call, seconds / _ROUNDS, rest) for name, call in calls.items()}
        for _ in range(_ROUNDS)
    ]
    return {name: statistics.median(one[name] for one in rounds) for name in calls}


def is_slower(call: Call, other: Call) -> bool:
    """Whether `call` loses, by the best time of each. A clear winner takes only a few turns."""
    best = [math.inf, math.inf]
    for turn in range(1, _MOST_TURNS + 1):
        for k, one in enumerate((call, other)):
            start = time.thread_time()  # which leaves out waits for the GIL and for a core
            one()
            best[k] = min(best[k], time.thread_time() - start)
        if turn >= _FEWEST_TURNS and not best[1] / _CLEAR_LEAD < best[0] < best[1] * _CLEAR_LOSS:
            break
    return best[0] > best[1]


def median_seconds(call: Call, seconds: float, rest: float = _REST) -> float:
    def sample(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - start) / count

    time.sleep(rest)
    call()
    samples, deadline = [sample(1)], time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        samples.append(sample(1 + int(SAMPLE / max(samples[-1], 1e-7))))
    return statistics.median(samples)
