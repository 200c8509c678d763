"""`recurra.show`: what the compiler made of a cell, as text."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from recurra.backends.cpu import hardware, plan
from recurra.backends.cpu.abi import GROUP_ROWS
from recurra.backends.cpu.kernel import time_loop
from recurra.backends.cpu.kernel.layout import KernelLayout, Variant
from recurra.backends.cpu.runtime.kernel_table import problem
from recurra.backends.cpu.scan import kernel as scan_kernel
from recurra.backends.cpu.scan.program import CpuScan
from recurra.backends.interface import CannotRun
from recurra.backends.scan_interface import Sweep
from recurra.base.limits import MAX_THREADS, checked_size
from recurra.base.threads import get_num_threads
from recurra.graph import axes_printing
from recurra.graph.axes_step import AxesStep
from recurra.graph.printing import Listing
from recurra.graph.stage import Staged, stage
from recurra.graph.step import Step
from recurra.jit.flow import Module
from recurra.stack import schedule
from recurra.stack.schedule import Schedule
from recurra.stack.spec import Spec

_MOST = 1 << 40  # steps, or rows
_LEGEND = {
    "Forward": [],
    "Backward": ["It goes through time the other way. d:a is the loss's gradient for a."],
}


def show(
    spec: Any,
    *,
    training: bool = False,
    steps: int = 100,
    batch: int = 1,
    threads: int | None = None,
    assembly: bool = False,
) -> None:
    """Prints a Spec's staged step, and the CPU's plan for a call of this size. Nothing is run.

    `spec` may also be a Net or a Recurrent. `training` turns dropout on, and adds the tape and the
    backward step. `assembly` adds each kernel's machine code.
    """
    if not isinstance(spec := getattr(spec, "spec", spec), Spec):
        raise TypeError(
            "show takes a Spec, as in recurra.Spec(cell, input_size, hidden_size), a Net or a "
            f"Recurrent; got {type(spec).__name__}"
        )
    size = (
        checked_size("steps", steps, _MOST),
        checked_size("batch", batch, _MOST),
        get_num_threads() if threads is None else checked_size("threads", threads, MAX_THREADS),
    )
    obstacle = hardware.obstacle()
    if obstacle and assembly:
        raise CannotRun(f"there is no assembly, as the cpu back end cannot run: {obstacle}")
    runs = {"Forward": schedule.inference(spec, bool(training))}
    if training:
        both = schedule.training(runs["Forward"])
        runs = {"Forward": both.forward, "Backward": both.backward}
    lines = [repr(spec)]
    has_axes = (forward := runs["Forward"]).has_axes
    if has_axes:
        lines += _steps_with_axes(forward)
    else:
        lines += (line for title, run in runs.items() for line in _steps(title, run))
    if obstacle:
        lines += [*_heading("Plan"), f"None, as the cpu back end cannot run: {obstacle}"]
    elif has_axes:
        lines += _plans_with_axes(forward, Sweep(*size[:2]), assembly)
    else:
        lines += _plans(runs, *size)
        if assembly:
            lines += (line for title, run in runs.items() for line in _assembly(title, run))
    print("\n".join(lines))


def _heading(title: str) -> list[str]:
    return ["", title, "=" * len(title)]


def _distinct_steps(run: Schedule) -> dict[Step, str]:
    """Each step that the schedule has, and the layers that use it."""
    layers: dict[Step, list[int]] = {}
    reverse_only: dict[Step, bool] = {}
    for one in sorted(run.passes, key=lambda one: one.index):
        layers.setdefault(one.step, []).append(one.layer)
        reverse_only[one.step] = reverse_only.get(one.step, True) and one.reverse
    return {
        step: (f"layer {own[0]}" if own[0] == own[-1] else f"layers {own[0]} to {own[-1]}")
        + ", in reverse" * reverse_only[step]
        for step, own in layers.items()
    }


def _layouts(run: Schedule) -> dict[Step, KernelLayout]:
    variants = {one.step: Variant.of(run, one) for one in run.passes}
    return {s: KernelLayout(s, run.dtype, hardware.host(), v) for s, v in variants.items()}


def _steps(title: str, run: Schedule) -> Iterator[str]:
    """With a CPU to plan for, the loops are shown as its kernel has them, after fission."""
    layouts = {} if hardware.obstacle() else _layouts(run)
    for step, users in _distinct_steps(run).items():
        layout = layouts.get(step)
        staged = Staged(layout.step, layout.sections) if layout else stage(step)
        listing = Listing(staged)
        yield from [*_heading(f"{title} step of {users}"), *_LEGEND[title], *listing.lines]
        if step.saves:
            yield from _heading(f"Tape of {users}")
            yield f"The backward step needs these {sum(step.tape)} numbers of each step and row:"
            for slot, value in staged.step.saves:
                yield f"  tape[{slot}] = {listing.text(value)}  (width {value.width})"


def _steps_with_axes(run: Schedule) -> Iterator[str]:
    for step, users in _distinct_steps(run).items():
        assert isinstance(step, AxesStep)
        for title, lines in zip(_LEGEND, axes_printing.listings(step), strict=True):
            if lines:
                yield from [*_heading(f"{title} step of {users}"), *_LEGEND[title], *lines]


def _plans_with_axes(run: Schedule, sweep: Sweep, assembly: bool) -> Iterator[str]:
    machine, itemsize = hardware.host(), np.dtype(run.dtype).itemsize
    for step, users in _distinct_steps(run).items():
        assert isinstance(step, AxesStep)
        program = CpuScan(step.recurrence, run.dtype, step.wanted)
        kernels = dict(zip(_LEGEND, program.plan.kernels, strict=False))
        yield from _heading(f"Plan of {users} for steps={sweep.steps}, batch={sweep.rows}")
        yield f"CPU: {machine.isa.name}. Threads divide the tiles and the groups of rows"
        for title, one in kernels.items():
            tiles = math.prod(one.tile_counts)
            each_step = sum(len(time_loop.each_step) for time_loop in one.sections.time_loops)
            yield f"{title}:"
            yield f"  {tiles} tile(s); groups of up to {one.rows} row(s)"
            yield f"  {len(one.sections.running)} loop nests, {each_step} of them at each step"
            yield f"  packed weights: {tiles * one.packed_size * itemsize:,} bytes"
        if kept := sum(map(math.prod, program.tape_shapes(sweep))):
            yield f"Tape, besides a copy of the inputs: {kept * itemsize:,} bytes for each pass"
        for title, one in kernels.items() if assembly else ():
            yield from _heading(f"Assembly of the {title.lower()} kernel of {users}")
            yield _compiled(scan_kernel.generate(one))


def _plans(runs: dict[str, Schedule], steps: int, batch: int, threads: int) -> Iterator[str]:
    machine, slices = hardware.host(), 0
    yield from _heading(f"Plan for steps={steps}, batch={batch}, threads={threads}")
    yield f"CPU: {machine.isa.name}, with {machine.l2_bytes >> 10:,} KiB of L2 cache a core"
    for title, run in runs.items():
        by_step = _layouts(run)
        layouts = [by_step[one.step] for one in run.passes]
        task = problem(run, layouts)
        chosen = plan.plan(task, machine, steps, batch, threads, slices)
        algorithm, reason = plan.explained(chosen, task, machine, "auto")
        slices = chosen.slices  # the backward run keeps the forward run's
        yield f"{title}:"
        yield f"  algorithm: {algorithm}; {reason}"
        yield f"  rows: {slices} slice(s) of the batch, in groups of up to {GROUP_ROWS}"
        yield f"  work: about {task.work:,} multiply-adds a step, row and layer direction"
        yield f"  packed weights: {sum(layout.packed_bytes for layout in layouts):,} bytes"
        if any(one.step.saves for one in run.passes):
            width = sum(layout.strides["tape"] for layout in layouts)
            yield f"  tape: {steps * batch * width * np.dtype(run.dtype).itemsize:,} bytes"
        for step, users in _distinct_steps(run).items():
            layout = by_step[step]
            yield f"  kernel of {users}: vectors of {layout.lanes} x {run.dtype}"
            for product, panels in layout.panels.items():
                names = dict.fromkeys(b.name for node in product.nodes for b in node.attr.blocks)
                yield (
                    f"    {', '.join(names)}: {panels.format.name}, packed in {panels.number} "
                    f"panel(s) of {panels.width * layout.lanes} columns"
                )


def _assembly(title: str, run: Schedule) -> Iterator[str]:
    layouts = _layouts(run)
    for step, users in _distinct_steps(run).items():
        yield from _heading(f"Assembly of the {title.lower()} kernel of {users}")
        yield _compiled(time_loop.generate(layouts[step]))


def _compiled(module: Module) -> str:
    from recurra.jit import compiler  # LLVM is slow to import

    return compiler.compile_assembly(str(module), hardware.host().target)
