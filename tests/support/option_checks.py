"""Holds a spec against the written-out equations, forward, backward and as a stream."""

from dataclasses import replace

import numpy as np

import oracles
import recurra
from gradients import assert_all_close, assert_matches_finite_differences, random_problem
from nets import assert_close

SIZE, STEPS, LENGTHS = 5, 6, [4, 0, 6, 1]


def double_spec(cell, num_layers=1, **options):
    return recurra.Spec(cell, SIZE, SIZE, num_layers, dtype="float64", **options)


def loud_problem(spec, **options):
    """Inputs and states large enough to reach clips and thresholds."""
    problem = random_problem(spec, STEPS, len(LENGTHS), lengths=LENGTHS, resets=True, **options)
    loud = {k: 2 * a for k, a in problem.arrays.items() if k == "x" or k.startswith("state:")}
    return problem.changed(loud)


def assert_forward_is_right(spec, backend):
    problem = loud_problem(spec)
    x, state, net = (
        problem.arrays["x"],
        problem.state,
        recurra.Net(spec, problem.weights, backend=backend),
    )
    given = {"lengths": problem.lengths, "reset": problem.reset, "inputs": problem.inputs}
    expected = oracles.run(spec, problem.weights, x, state, **given)
    assert_close(net(x, state, **given), expected)
    if spec.direction == "forward":
        stream = net.stream(len(LENGTHS))
        stream.state = state
        assert_close((stream.step(x, **given), stream.state), expected)
        stream.state = state
        for t in range(STEPS):
            y = stream.step(
                x[t], inputs={k: a[t] for k, a in (problem.inputs or {}).items()} or None
            )
        whole, final = oracles.run(spec, problem.weights, x, state, inputs=problem.inputs)
        assert_close((y, stream.state), (whole[-1], final))


def assert_backward_is_right(spec, backend, recompute=False):
    problem = loud_problem(spec)
    y, state, _ = problem.forward(backend)
    given = {"lengths": problem.lengths, "reset": problem.reset, "inputs": problem.inputs}
    if not spec.dropout:
        expected = oracles.run(spec, problem.weights, problem.arrays["x"], problem.state, **given)
        assert_close((y, state), expected)
    assert_matches_finite_differences(replace(problem, spec=replace(spec, fill=0)), backend)
    if recompute:
        assert_close(problem.forward(backend, recompute=4)[:2], (y, state))
        assert_all_close(problem.gradients(backend, recompute=4), problem.gradients(backend))


def packed(array, lengths):
    """Time-major data, whose lengths do not increase, in packed form."""
    return array[np.arange(len(array))[:, None] < lengths]
