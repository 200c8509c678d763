"""Runs a training problem on the emulator, and works out what it should give."""

import dataclasses

import numpy as np

import oracles
from emulator import Emulator, NumpyDevice
from gradients import assert_all_close
from recurra.backends.cuda.geometry import PRECISIONS, BlockTeam
from recurra.backends.cuda.plan import LoopPlan
from recurra.backends.cuda.program import CudaProgram
from recurra.stack import schedule

# As a share of each array's largest element: a few roundings of the format, over a few steps.
TOLERANCE = {"float32": 2e-5, "tf32": 4e-3, "float16": 4e-3, "bfloat16": 3e-2}
SEED_VALUE = 7  # as in Problem.forward


def representable(problem, precision):
    """The float64 problem whose numbers the data type holds exactly."""

    def rounded(array):
        return array.astype(PRECISIONS[precision].dtype).astype(np.float64)

    return dataclasses.replace(
        problem,
        arrays={name: rounded(array) for name, array in problem.arrays.items()},
        dy=rounded(problem.dy),
        dstate=tuple(map(rounded, problem.dstate)),
    )


class Run:
    """A time-major or packed float64 problem, in `precision`."""

    def __init__(self, problem, algorithm, precision="float32", emulator=None):
        self.problem, self.algorithm, self.precision = problem, algorithm, precision
        self.spec = dataclasses.replace(problem.spec, dtype="float32")
        self.emulator = emulator or Emulator()
        self.device, self.dtype = NumpyDevice(self.emulator), PRECISIONS[precision].dtype
        self.states = [state.name for state in self.spec.cell.states]
        self.weights = {name: self.given(w) for name, w in problem.weights.items()}
        steps, batch = len(problem.arrays["x"]), problem.dstate[0].shape[1]
        lengths = None if problem.lengths is None else np.array(problem.lengths, np.int64)
        offsets = None
        if self.spec.layout == "packed":
            steps = int(lengths.max())
            live = (lengths > np.arange(steps)[:, None]).sum(1)
            offsets = np.cumsum(live) - live
        self.extent = schedule.Extent(steps, batch, lengths, offsets, SEED_VALUE)
        self.reset = None if problem.reset is None else np.ascontiguousarray(problem.reset)

    def given(self, array):
        return self.device.upload(array, self.dtype)

    def fresh(self, like):
        return self.device.empty(like.shape, self.dtype)

    def program(self, which):
        return CudaProgram(which, self.precision, self.emulator.hardware, self.algorithm)

    def execute(self, which, buffers, gradients=None):
        buffers = buffers | {"reset": self.reset}
        self.program(which).run(self.extent, buffers, self.weights, gradients, self.device)
        self.device.check_guards()

    def forward(self, which=None, **more):
        """The output, the final states by number, and the buffers `more`."""
        problem = self.problem
        buffers = {n: self.given(a) for n, a in problem.arrays.items() if n[:6] in ("x", "input:")}
        for name, array in zip(self.states, problem.state or (), strict=False):
            buffers[f"initial:{name}"] = self.given(array)
        results = {"y": self.fresh(problem.dy), **dict(enumerate(map(self.fresh, problem.dstate)))}
        buffers |= {f"final:{name}": results[k] for k, name in enumerate(self.states)}
        which = which or schedule.inference(self.spec, True)
        self.execute(which, buffers | more | {"y": results["y"]})
        return _widened(results)

    def train(self, frozen=frozenset(), defer_weights=False):
        """The results of `forward`, and the gradients under the names of the problem's arrays."""
        problem, zeros = self.problem, self.device.zeros
        training = schedule.training(schedule.inference(self.spec, True), frozen, defer_weights)
        tape = self.device.empty(
            (self.program(training.forward).tape_size(self.extent),), "float32"
        )
        results = self.forward(training.forward, tape=tape)
        found = {name: zeros(array.shape, self.dtype) for name, array in problem.arrays.items()}
        found["x"] = self.fresh(found["x"])
        buffers = {f"d:{n}": array for n, array in found.items() if n[:6] in ("x", "input:")}
        buffers |= {"tape": tape, "d:y": self.given(problem.dy)}
        for k, name in enumerate(self.states):
            buffers[f"initial:d:{name}"] = self.given(problem.dstate[k])
            buffers[f"final:d:{name}"] = found.get(f"state:{k}")
        for which in filter(None, training[1:]):
            self.execute(which, buffers, found)
        return results, _widened({name: a for name, a in found.items() if name not in frozen})


def _widened(arrays):
    return {name: array.astype(np.float64) for name, array in arrays.items()}


def by_oracle(problem, step=None):
    """The forward results, from the equations written out in NumPy."""
    given = {"lengths": problem.lengths, "reset": problem.reset, "inputs": problem.inputs}
    x, spec = problem.arrays["x"], problem.spec
    y, state = oracles.run(spec, problem.weights, x, problem.state, step=step, **given)
    return {"y": y, **dict(enumerate(state))}


def by_reference(problem):
    """The forward results and the gradients, from the reference back end in float64."""
    y, state, tape = problem.forward("reference")
    gradients = problem.backward(tape)
    return {"y": y, **dict(enumerate(state))}, {name: gradients[name] for name in problem.arrays}


def assert_slopes_match_the_oracle(problem, gradients, tolerance):
    """Along a random direction in each array, by central differences of the written equations."""

    def loss(name, change):
        found = by_oracle(problem.changed({name: problem.arrays[name] + change})).values()
        return sum(map(np.vdot, found, (problem.dy, *problem.dstate)))

    random = np.random.default_rng(1)
    for name, gradient in gradients.items():
        direction = random.standard_normal(gradient.shape)
        slope = (loss(name, 1e-6 * direction) - loss(name, -1e-6 * direction)) / 2e-6
        error = abs(np.vdot(gradient, direction) - slope)
        assert error <= tolerance * max(np.linalg.norm(gradient), 1), name


def assert_matches_reference(run, **options):
    """Every element of the results and the gradients, which it returns."""
    found, expected = run.train(**options), by_reference(run.problem)
    for ours, theirs in zip(found, expected, strict=True):
        assert_all_close(ours, {name: theirs[name] for name in ours}, TOLERANCE[run.precision])
    return found


def force_team(monkeypatch, method, blocks, threads, rows):
    """Stands in for the planner, to reach with a small problem what only a large one would get."""

    def plan(problem, hardware, methods):
        return LoopPlan(method, BlockTeam(problem.precision, method, blocks, threads, rows), 0, {})

    monkeypatch.setattr("recurra.backends.cuda.program._plan", plan)
