"""A workload with the seeded data that every contender is given."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recurra.base.limits import require_memory
from recurra.cli.benchmark.workloads import Task, Workload
from recurra.stack.schedule import Array
from recurra.train import initial_weights

# One call of the timed work. It returns the output; for training, the gradients of the input and
# of each weight in the spec's order; for a whole step, the loss.
Run = Callable[[], Sequence[Any]]


class BenchmarkJob:
    def __init__(self, workload: Workload, threads: int) -> None:
        self.workload, self.spec, self.threads = workload, workload.spec, threads
        self.task, steps, batch = workload.task, workload.steps, workload.batch
        widths = self.spec.input_size + self.spec.output_size
        require_memory("the data, in float32 and float64,", steps * batch * widths * 12)
        random = np.random.default_rng(0)
        self.weights = initial_weights(self.spec, random)
        for name, weight in self.weights.items():
            # At a gain of 1 the LayerNorm LSTM is chaotic, and no float32 result can be checked.
            if name.startswith("gain_hh"):
                weight *= 0.25
        self.x = random.standard_normal((steps, batch, self.spec.input_size), np.float32)
        self.dy = random.standard_normal((steps, batch, self.spec.output_size), np.float32)
        self.lengths: Array | None = None
        if workload.ragged:
            spread = np.linspace(steps, max(steps // 6, 1), batch).astype(np.int64)
            self.lengths = random.permutation(spread)

    @property
    def operations(self) -> int | None:
        """The floating-point operations of the layer's products, if the layer is all that runs."""
        if self.task is Task.WHOLE_STEP:
            return None
        frames = self.x[..., 0].size if self.lengths is None else int(self.lengths.sum())
        forward = 2 * frames * sum(w.size for w in self.weights.values() if w.ndim == 2)
        return 3 * forward if self.task is Task.TRAIN else forward

    @property
    def suffixes(self) -> list[list[str]]:
        """What the weights' names end in, by layer and direction."""
        directions = ["", "_reverse"][: self.spec.directions]
        return [[f"_l{k}{end}" for end in directions] for k in range(self.spec.num_layers)]
