"""Generates an exported net's C functions, which run each pass in blocks of steps."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from recurra.backends.cpu.abi import LINE
from recurra.backends.cpu.hardware import Hardware
from recurra.backends.cpu.kernel.layout import KernelLayout, Variant
from recurra.backends.cpu.kernel.weight_formats import FORMATS
from recurra.backends.cpu.scan.embedded import EmbeddedScan
from recurra.export.axes_blocks import FAULTS, AxesBlock
from recurra.export.blocks import BLOCK_STEPS, Cursor, StepBlock
from recurra.export.interface import Interface, Scratch
from recurra.graph.cell import initial_values
from recurra.graph.step import Step
from recurra.jit.flow import Module, loop
from recurra.jit.ir import I32, I64, PTR, IrValue, Pointer, Type, at_least, stack
from recurra.jit.mode import flushing_subnormals
from recurra.stack.schedule import Pass, final_port, initial_port


class EmbeddedWeights(NamedTuple):
    content: bytes
    starts: Sequence[int]  # of each pass's weights
    scans: Sequence[EmbeddedScan] = ()  # for a cell with axes, each pass's kernel


class Code:
    """The IR module. Its scratch holds the kernels' records, an unused output and spare buffers."""

    def __init__(self, interface: Interface, machine: Hardware, weights: EmbeddedWeights) -> None:
        self.module = module = Module(aligned=True)
        self._interface, self._target = interface, machine.target
        self._schedule = schedule = interface.schedule
        self._element = FORMATS[schedule.dtype].lane
        self._itemsize = self._element.bits // 8
        self._packed = module.data(weights.content, LINE)
        self._packed_starts = dict(zip(schedule.passes, weights.starts, strict=True))

        @functools.cache
        def block(step: Step, variant: Variant) -> StepBlock:
            return StepBlock(module, KernelLayout(step, schedule.dtype, machine, variant))

        def blocks(one: Pass) -> Mapping[int, StepBlock | AxesBlock]:
            if weights.scans:
                scan = weights.scans[one.index]
                return {
                    n: AxesBlock(module, one, scan, schedule.dtype, n) for n in (BLOCK_STEPS, 1)
                }
            variant = Variant.of(schedule, one)._replace(kept=(), splits=False, rows=1)
            return {n: block(one.step, variant._replace(records=n)) for n in (BLOCK_STEPS, 1)}

        self._blocks = {one: blocks(one) for one in schedule.passes}
        arrays = [*interface.inputs, interface.output]
        self._arguments = [item.key for item in arrays]
        self._widths = {item.key: item.width for item in arrays} | dict(schedule.spares)
        self._widths |= dict.fromkeys(schedule.fixed, 0)  # from one step to the next
        self.may_fail = any(scan.may_fail for scan in weights.scans)

        spare = sum(schedule.spares.values()) * self._itemsize
        step, sequence = (LINE + self._spares_start(steps) for steps in (1, BLOCK_STEPS))
        self.scratch = Scratch(step + spare, sequence, spare)

        pointers, size = [PTR] * (2 + len(arrays)), Type(f"i{machine.target.address_bits}")
        module.define([PTR], self._emit_reset, export=f"{interface.name}_reset")
        module.define([*pointers, size], self._emit_sequence, export=f"{interface.name}_sequence")
        if interface.has_step:
            module.define(pointers, self._emit_step, export=f"{interface.name}_step")

    def _records_bytes(self, steps: int) -> int:
        return max(blocks[steps].scratch_bytes for blocks in self._blocks.values())

    def _spares_start(self, steps: int) -> int:
        drops = any(w.keep for one in self._schedule.passes for w in one.windows.values())
        return self._records_bytes(steps) + drops * self._interface.output.width * self._itemsize

    def _emit_reset(self, state: IrValue) -> None:
        spec, edges = self._interface.spec, itertools.pairwise(self._interface.state_starts())
        for declared, (start, stop) in zip(spec.states, edges, strict=True):
            target = Pointer(state, self._element)
            if isinstance(declared.initial, tuple):
                array = initial_values(declared, spec.hidden_size).astype(spec.dtype)
                source = Pointer(self.module.data(array.tobytes(), LINE), self._element)
                with loop(start, stop, array.size) as row, loop(0, array.size) as index:
                    target[row + index] = source[index]
            else:
                with loop(start, stop) as index:
                    target[index] = float(declared.initial)

    def _emit_step(self, state: IrValue, scratch: IrValue, *arrays: IrValue) -> IrValue | None:
        scratch = self._started(scratch)
        buffers = self._buffers(arrays, scratch + self._spares_start(1), 1)
        with flushing_subnormals(self._target):
            for one, blocks in self._blocks.items():
                self._run(one, blocks[1], state, scratch, self._cursors(one, buffers))
        return self._status()

    def _emit_sequence(self, state: IrValue, scratch: IrValue, *rest: IrValue) -> IrValue | None:
        *arrays, count = rest
        steps = count if count.type == I64 else count.convert("zext", I64)
        scratch = self._started(scratch)
        buffers = self._buffers(arrays, scratch + self._spares_start(BLOCK_STEPS), steps)
        unwanted = Cursor(scratch + self._records_bytes(BLOCK_STEPS))
        with flushing_subnormals(self._target):
            for one in self._schedule.passes:
                cursors = self._cursors(one, buffers)
                ranges = [(cursors, steps)]
                if kept := {port: w.keep for port, w in one.windows.items() if w.keep}:
                    early = at_least(steps - max(kept.values()), 0)
                    later = _moved(cursors, early) | {port: cursors[port] for port in kept}
                    ranges = [(cursors | dict.fromkeys(kept, unwanted), early)]
                    ranges.append((later, steps - early))
                for own, length in ranges[:: -1 if one.reverse else 1]:
                    self._walk(one, state, scratch, own, length)
        return self._status()

    def _started(self, scratch: IrValue) -> Pointer:
        """The aligned scratch of the function that is being written, which has no faults so far."""
        if self.may_fail:
            self._faults = stack(self._element, 1)
            self._faults[0] = 0.0
        return line_aligned(scratch)

    def _status(self) -> IrValue | None:
        """1 if a look-up has failed, and else 0. A net with no look-ups returns nothing."""
        return (self._faults[0] > 0).convert("zext", I32) if self.may_fail else None

    def _buffers(
        self, arrays: Sequence[IrValue], spare: Pointer, steps: IrValue | int
    ) -> dict[str, Pointer]:
        buffers = dict(zip(self._arguments, map(Pointer, arrays), strict=True))
        for name, width in self._schedule.spares.items():
            buffers[name], spare = spare, spare + steps * (width * self._itemsize)
        return buffers

    def _cursors(self, one: Pass, buffers: Mapping[str, Pointer]) -> dict[str, Cursor]:
        """Cursors for the ports that have a value at each step."""
        size = self._itemsize
        return {
            port: Cursor(buffers[w.buffer] + w.offset * size, self._widths[w.buffer] * size, w.add)
            for port, w in one.windows.items()
            if w.buffer in buffers
        }

    def _walk(
        self,
        one: Pass,
        state: IrValue,
        scratch: IrValue,
        cursors: dict[str, Cursor],
        steps: IrValue,
    ) -> None:
        if one.reverse:
            cursors = {
                p: c._replace(stride=-c.stride) for p, c in _moved(cursors, steps - 1).items()
            }
        done: IrValue | int = 0
        for block in self._blocks[one].values():
            stop = steps - steps % block.steps
            with loop(done, stop, block.steps) as step:
                self._run(one, block, state, scratch, _moved(cursors, step))
            done = stop

    def _run(
        self,
        one: Pass,
        block: StepBlock | AxesBlock,
        state: IrValue,
        scratch: IrValue,
        cursors: dict[str, Cursor],
    ) -> None:
        states = {FAULTS: Cursor(self._faults)} if self.may_fail else {}
        interface = self._interface
        for item, start in zip(interface.states, interface.state_starts(), strict=False):
            row = Cursor(Pointer(state, self._element) + (start + one.index * item.width))
            states |= {initial_port(item.key): row, final_port(item.key): row}
        block.run(self._packed + self._packed_starts[one], scratch, cursors | states)


def _moved(cursors: Mapping[str, Cursor], steps: IrValue) -> dict[str, Cursor]:
    return {
        port: cursor._replace(address=Pointer(cursor.address) + steps * cursor.stride)
        for port, cursor in cursors.items()
    }


def line_aligned(address: IrValue) -> Pointer:
    """The next cache line, so that the caller's scratch may start anywhere."""
    return Pointer(address) + (-address.convert("ptrtoint", I64) & (LINE - 1))
