"""`scan`: records the first step, or confirms it by a dry run, and runs the program for it."""

import functools
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from recurra.backends.interface import CannotRun
from recurra.backends.scan_interface import GuardFailed
from recurra.base.limits import checked_choice
from recurra.torch.execution import context, dynamo
from recurra.torch.execution.choice import tell_stepwise
from recurra.torch.scanning.binding import run_plan
from recurra.torch.scanning.choice import LoopIsFaster, check_gain
from recurra.torch.scanning.dry_run import StepValues, logs_for
from recurra.torch.scanning.loop import Loop
from recurra.torch.scanning.plan import Plan, planned
from recurra.torch.scanning.problem import Problem, Results, Step
from recurra.torch.scanning.recording import Recording, Unsupported
from recurra.torch.scanning.trial import Trial, saving_plainly

logger = logging.getLogger("recurra")


def scan(
    step: Step,
    init: Any,
    xs: Any = None,
    *,
    dim: int = 0,
    reverse: bool = False,
    steps: int | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    reset: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` over time as one compiled loop, and stacks the ys.

    `step` is ordinary PyTorch with no side effects. All that it closes over gets its gradient.
    `init`, `xs` and `y` are tensors, or tuples, lists and dicts of them.

    Args:
        dim: the axis of time, in `xs` and in the stacked ys.
        reverse: runs from the last step to the first. The ys stay in the order of `xs`.
        steps: the number of steps, when `xs` is None.
        lengths: the number of steps of each row. Past it, a row's ys are zero.
        reset: booleans, `[steps, batch]` or with `dim=1` `[batch, steps]`. Where one is true, the
            row starts that step from `init`.
        backend: "auto" runs the Python loop, with a warning, for a step that cannot be compiled.
            "cpu" and "cuda" raise `recurra.CannotRun` instead, and "loop" never compiles.

    Returns:
        The last carry, and the ys.
    """
    if torch.compiler.is_dynamo_compiling() and not dynamo.must_trace():
        options = {"steps": steps, "lengths": lengths, "reset": reset, "backend": backend}
        return dynamo.outside(scan, step, init, xs, dim=dim, reverse=reverse, **options)  # type: ignore[no-any-return]
    checked_choice("backend", backend, ("auto", "cpu", "cuda", "loop"))
    problem = Problem(step, init, xs, dim, reverse, steps, lengths, reset)
    if torch.compiler.is_dynamo_compiling() and backend in ("auto", "loop"):
        return problem.result(Loop(problem).finish())  # the user has asked for one graph
    try:
        return problem.result(_run(problem, backend))
    except CannotRun:
        raise
    except Exception as error:
        error.add_note(problem.how_step_is_called())
        raise


@context.never_traced
def _run(problem: Problem, backend: str) -> Results:
    problem.init, problem.xs = context.unwrapped(problem.init), context.unwrapped(problem.xs)
    loop, leaves = Loop(problem), [*problem.init, *problem.xs]
    is_nested = context.recording_a_step()  # the outer scan takes this one's steps as its own
    is_empty = not problem.longest or problem.has_no_rows
    if is_nested or is_empty:
        return loop.finish()
    if backend == "loop":
        tell_stepwise("loop", "it was asked for")
        return loop.finish()
    device = context.device_type(problem.placed)
    try:
        _check_context(leaves, device, backend)
        results = _compiled(problem, loop, backend)
        if device == "cpu":  # a GPU's layer adds its own entry
            tell_stepwise("cpu", "scan compiles the step")
        return results
    except LoopIsFaster as choice:
        logger.info("scan: the Python loop is faster, as %s", choice)
        tell_stepwise("loop", f"it is faster, as {choice}")
        return loop.finish()
    except Unsupported as refusal:
        reason = str(refusal)
    if backend != "auto":
        raise CannotRun(f"scan cannot compile this call: {reason}")
    results = loop.finish()
    tell_stepwise("loop", reason)
    warnings.warn(f"scan runs as a Python loop: {reason}", RuntimeWarning, stacklevel=3)
    return results


def _check_context(leaves: list[Tensor], device: str, backend: str) -> None:
    if not context.eager(leaves):
        raise Unsupported("runs under a tracer or a transform, or on a subclass of Tensor")
    if device not in (("cpu", "cuda") if backend == "auto" else (backend,)):
        raise Unsupported(f"is given tensors on the device {device}")
    if any(leaf.layout is not torch.strided for leaf in leaves):
        raise Unsupported("is given a sparse tensor")


class _Known:
    """What is known of a recording."""

    def __init__(self, outcome: Plan | Unsupported) -> None:
        self.outcome = outcome
        self.numbers: list[float] | None = None  # with which two steps were last seen to be alike


@functools.lru_cache(maxsize=256)
def _known(recording: Recording, batch: int | None, has_lengths: bool, has_reset: bool) -> _Known:
    try:
        plan = planned(recording, batch, has_lengths, has_reset)
    except Unsupported as refusal:
        return _Known(Unsupported(refusal.reason, refusal.site))
    logger.info("scan: a step of %d nodes, on %d rows", len(plan.recurrence.nodes), plan.rows)
    return _Known(plan)


def _compiled(problem: Problem, loop: Loop, backend: str) -> Results:
    """If it raises Unsupported, `loop` is ready to go on from the steps that have been run."""
    on_cpu = context.device_type(problem.placed) == "cpu"  # as a dry run's placeholders are
    logs = logs_for(problem)
    with saving_plainly():
        confirmed = logs.dry_run(problem) if on_cpu else None
    if confirmed:
        values, plan = confirmed
        problem.check(values.results)
        loop.rows = plan.row_axes
        return _guarded(plan, problem, backend, values)
    trials = [_trial(problem, loop, logs_calls=on_cpu and logs.is_worth_writing)]
    first = trials[0]
    try:
        problem.check(first.results)
        if first.recording is None:
            raise first.recorder.refusal or AssertionError
        options = problem.batch, problem.lengths is not None, problem.reset is not None
        known = _known(first.recording, *options)
        loop.copies = first.writes_arguments
        if isinstance(plan := known.outcome, Unsupported):
            raise Unsupported(plan.reason, plan.site)
        loop.rows = plan.row_axes
        if known.numbers != first.recorder.numbers and problem.longest > 1:
            loop.advance(first.plain_results())
            trials.append(_trial(problem, loop, first))
            if difference := trials[1].difference(first):
                raise difference
            known.numbers = first.recorder.numbers
        if first.call_logger and known.numbers == first.recorder.numbers:
            first.call_logger.write(logs, first.results, plan)
        drawn = [trial.recorder.draws for trial in trials]
        return _guarded(plan, problem, backend, first.values, drawn)
    except Unsupported:
        for trial in trials[len(loop.ys) :]:
            loop.advance(trial.plain_results())
        raise


def _guarded(
    plan: Plan, problem: Problem, backend: str, step: StepValues, drawn: Any = ()
) -> Results:
    if backend == "auto" and context.device_type(problem.placed) == "cpu":
        check_gain(plan, problem.longest)
    try:
        return run_plan(plan, problem, backend, step, drawn)
    except GuardFailed:
        reason = "meets an index, an integer or an argument that is out of range"
        raise Unsupported(reason) from None


def _trial(
    problem: Problem, loop: Loop, earlier: Trial | None = None, logs_calls: bool = False
) -> Trial:
    try:
        return Trial(problem, loop.arguments(), earlier, logs_calls)
    except RuntimeError as error:
        if not torch.is_grad_enabled():
            raise
        refusal = Unsupported(f"cannot be differentiated ({error})")
    # A trial's copies require gradients, which some operations refuse. If the fault is the step's
    # own, this raises it again.
    loop.step()
    raise refusal
