"""A pass of a cell with axes, as the blocks of steps that an exported net's functions run."""

from collections.abc import Mapping

import numpy as np

from recurra.backends.cpu.abi import LINE
from recurra.backends.cpu.hardware import Hardware
from recurra.backends.cpu.kernel.weight_formats import FORMATS
from recurra.backends.cpu.scan.embedded import EmbeddedScan
from recurra.base.checks import Array
from recurra.export.blocks import Cursor
from recurra.graph.axes_rewrite import weight_port
from recurra.graph.axes_step import AxesStep, state_port
from recurra.jit.flow import Module, loop
from recurra.jit.ir import IrValue, Pointer
from recurra.stack.schedule import Pass, initial_port

FAULTS = "faults"  # the cursor of a number that grows when a look-up fails


def embedded(
    one: Pass, weights: Mapping[str, Array], dtype: str, machine: Hardware, one_step: bool
) -> EmbeddedScan:
    step = one.step
    assert isinstance(step, AxesStep)
    own = {weight_port(p.name): weights[p.name + one.suffix] for p in step.parameters}
    return EmbeddedScan(
        step.recurrence, dtype, machine, own | step.constants(one.scalars), one_step
    )


class AxesBlock:
    """As a `StepBlock`. Outputs pass through the scratch, as they may replace x or be added up."""

    def __init__(
        self, module: Module, one: Pass, scan: EmbeddedScan, dtype: str, steps: int
    ) -> None:
        assert isinstance(one.step, AxesStep)
        self._module, self._step, self._scan, self.steps = module, one.step, scan, steps
        self._states = list(one.state_widths())
        self._element, self._itemsize = FORMATS[dtype].lane, np.dtype(dtype).itemsize
        self._outputs_start = -(-scan.scratch_bytes // LINE) * LINE
        widths = sum(value.width for _, value in one.step.outputs)
        self.scratch_bytes = self._outputs_start + steps * widths * self._itemsize

    def run(self, packed: IrValue, scratch: IrValue, cursors: Mapping[str, Cursor]) -> None:
        arrays = {state_port(name): cursors[initial_port(name)][:2] for name in self._states}
        for port in self._step.inputs:
            arrays[port] = cursors[port].address, cursors[port].stride // self._itemsize
        spare, staged = Pointer(Pointer(scratch) + self._outputs_start, self._element), []
        for (port, _), value in self._step.outputs:
            arrays[port] = spare, value.width
            staged.append((spare, value.width, cursors[port]))
            spare += self.steps * value.width
        faults = cursors[FAULTS].address if self._scan.may_fail else None
        self._scan.emit(self._module, packed, scratch, arrays, self.steps, faults)
        for source, width, (address, stride, add) in staged:
            with loop(0, self.steps) as step, loop(0, width) as k:
                target = Pointer(Pointer(address) + step * stride, self._element)
                number = source[step * width + k]
                target[k] = target[k] + number if add else number
