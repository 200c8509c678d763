"""Lists a kernel's work in order, and groups it into phases with barriers between them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from recurra.backends.cpu import abi
from recurra.backends.cpu.kernel import transfer
from recurra.backends.cpu.kernel.elementwise import emit_fused_loop, splits_rows
from recurra.backends.cpu.kernel.frame import Frame
from recurra.backends.cpu.kernel.layout import KernelLayout, Place
from recurra.backends.cpu.kernel.matmul import emit_products
from recurra.backends.cpu.kernel.matmul_unpacked import emit_in_place
from recurra.backends.cpu.kernel.weight_gradients import emit_gradient
from recurra.graph.stage import FusedLoop, Section, Stage
from recurra.graph.step import Gradient
from recurra.jit.flow import Module, Variable
from recurra.jit.ir import BOOL, VOID, IrValue, Pointer, call, const, select


class Operation(NamedTuple):
    emit: Callable[[Frame], None]
    split: Hashable  # operations that are split alike give a thread the same elements
    writes: Iterable[Hashable] = ()
    reads: Iterable[Hashable] = ()  # the same elements as it writes
    reads_whole: Iterable[Hashable] = ()


def phases(operations: Iterable[Operation]) -> list[list[Operation]]:
    """Cuts a sequence wherever an operation may read what another thread has just written."""
    result: list[list[Operation]] = []
    written: dict[Hashable, Hashable] = {}
    for operation in operations:
        foreign = any(written.get(n, operation.split) != operation.split for n in operation.reads)
        if not result or foreign or any(n in written for n in operation.reads_whole):
            result.append([])
            written = {}
        result[-1].append(operation)
        written |= dict.fromkeys(operation.writes, operation.split)
    return result


class Operations:
    """Builds a kernel's operations. Each stage is a function, with the registers to itself."""

    def __init__(
        self, module: Module, layout: KernelLayout, context: transfer.LoopArguments
    ) -> None:
        self._module, self._layout, self._context = module, layout, context

    def before(self, chunk: transfer.Chunk) -> list[Operation]:
        gather = functools.partial(transfer.gather, context=self._context, chunk=chunk)
        gathers = [
            Operation(functools.partial(gather, node), node.width, [node])
            for node in self._layout.gathered
        ]
        return gathers + self._section(Section.BEFORE)

    def loop(self, step: Variable) -> list[Operation]:
        return self._section(Section.LOOP, step)

    def _section(self, section: Section, step: Variable | None = None) -> list[Operation]:
        storing = {stage for (stage, _), places in self._layout.stores.items() if places}
        stages = self._layout.sections[section]
        return [
            self._stage(s, step) for s in stages if s in storing or not isinstance(s, FusedLoop)
        ]

    def after(self, chunk: transfer.Chunk) -> list[Operation]:
        step = self._layout.step
        scatter = functools.partial(transfer.scatter, context=self._context, chunk=chunk)
        scatters = [
            Operation(functools.partial(scatter, output), output.value.width, reads=[output.value])
            for output in step.outputs
        ]
        gradients = map(self._gradient, step.gradients)
        return [*self._section(Section.AFTER), *scatters, *gradients]

    def _stage(self, stage: Stage, step: Variable | None) -> Operation:
        if isinstance(stage, FusedLoop):
            emit = self._apart(lambda frame: emit_fused_loop(stage, frame))
            rows = "a chunk's records" if step is None else "a step's rows"
            split = rows if splits_rows(stage) else stage.width
            return Operation(emit, split, stage.nodes, stage.reads)
        if self._layout.in_place:
            emit = self._apart(lambda frame: emit_in_place(stage, frame))
        elif step is None:
            emit = self._apart(lambda frame: emit_products(stage, frame, const(BOOL, 0), None))
        else:

            def emit(frame: Frame) -> None:
                order = (step.value & 1).differs(0), self._context.one.descending.differs(0)
                self._apart(lambda f, *args: emit_products(stage, f, *args), *order)(frame)

        return Operation(emit, stage.nodes[0].width, stage.nodes, reads_whole=stage.reads)

    def _gradient(self, gradient: Gradient) -> Operation:
        layout, (name, row, column) = self._layout, gradient.target
        number, shape = layout.parameters[name]

        def emit(frame: Frame) -> None:
            call, accumulator = self._context.call, self._context.group.accumulator
            entry = abi.ParameterRecord.at(self._context.one.parameters, number)
            partials = Pointer(call.slot(abi.Fixed.PARTIALS).data, layout.element)
            partial = partials + ((accumulator - 1) * call.partial_stride + entry.partial_offset)
            array = select(accumulator.equals(0), call.slot(entry.gradient_slot).data, partial)
            target = Pointer(array, layout.element) + (row * (*shape, 1)[1] + column)
            self._apart(
                lambda f, address: emit_gradient(gradient, f, Pointer(address, layout.element)),
                target,
                places=[layout.home[factor] for factor in gradient.factors],
            )(frame)

        # Two uses of one weight that are cut differently must not add to it at the same time.
        others = [
            (name, other.target.row, other.left.width)
            for other in layout.step.gradients
            if other.target.name == name
            and (other.target.row, other.left.width) != (row, gradient.left.width)
            and -other.left.width < other.target.row - row < gradient.left.width
        ]
        own = name, row, gradient.left.width
        return Operation(emit, own[2], [own], [gradient.left], [*gradient.factors[1:], *others])

    def _apart(
        self, emit: Callable[..., None], *extra: IrValue, places: Sequence[Place] = ()
    ) -> Callable[[Frame], None]:
        """Moves `emit` into a function of its own. It gets the frame, and then `extra`."""
        layout = self._layout

        def body(rows: IrValue, *args: IrValue) -> None:
            rest = iter(args)
            bases = {space: Pointer(next(rest), layout.element) for space in layout.spaces}
            passed = {place: Pointer(next(rest), layout.element) for place in places}
            share = (next(rest), next(rest)) if layout.splittable else None
            emit(Frame(layout, bases, rows, share, passed), *rest)

        def emit_call(frame: Frame) -> None:
            addresses = [*(frame.bases[space] for space in layout.spaces), *map(frame.at, places)]
            args = [frame.rows, *addresses, *(frame.share or ()), *extra]
            call(VOID, self._module.define([a.type for a in args], body), *args)

        return emit_call
