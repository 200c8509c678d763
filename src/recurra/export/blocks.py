"""The CPU kernel, specialised to one row and a constant number of steps.

Every record that the kernel reads is written just ahead of it, on the stack. So LLVM folds away
the records, and with them all the code for other batches, lengths, strides and threads.
"""

from collections.abc import Mapping
from typing import NamedTuple

from recurra.backends.cpu import abi
from recurra.backends.cpu.kernel import transfer
from recurra.backends.cpu.kernel.layout import KernelLayout
from recurra.backends.cpu.kernel.time_loop import TimeLoop
from recurra.jit.flow import Module, table
from recurra.jit.ir import I64, PTR, VOID, IrValue, call

BLOCK_STEPS = 8  # a block reads the input weights once; more would take hardly less time


class Cursor(NamedTuple):
    """A pointer into one of the kernel's inputs or outputs, at the block's first step."""

    address: IrValue
    stride: IrValue | int = 0  # bytes to the next step; negative for a reverse pass
    add: int = 0


class StepBlock:
    """A generated function that runs one block of steps, as many as the layout has records."""

    def __init__(self, module: Module, layout: KernelLayout) -> None:
        self._module, self._layout, self.steps = module, layout, layout.variant.records
        self.scratch_bytes = layout.scratch()[1] * layout.itemsize
        self._function = module.define([PTR, PTR, *[PTR, I64, I64] * len(layout.ports)], self._emit)

    def run(self, packed: IrValue, scratch: IrValue, cursors: Mapping[str, Cursor]) -> None:
        ports = [field for port in self._layout.ports for field in cursors[port]]
        call(VOID, self._function, packed, scratch, *ports)

    def _emit(self, packed: IrValue, scratch: IrValue, *ports: IrValue) -> None:
        steps, fixed = self.steps, len(abi.Fixed)
        arrays: list[dict[str, IrValue | int]] = [
            {"data": address, "step_stride": stride, "column_stride": self._layout.itemsize}
            for address, stride in zip(ports[::3], ports[1::3], strict=True)
        ]
        slots = abi.SlotRecord.table([{}] * fixed + arrays)
        windows = abi.PortRecord.table(
            [{"slot": fixed + k, "add": a} for k, a in enumerate(ports[2::3])]
        )
        extent = dict.fromkeys(("steps", "total", "span_stop", "stop"), steps)
        rows: dict[str, IrValue | int] = {"count": 1, "rows": table([0]), "lengths": table([steps])}
        context = transfer.LoopArguments(
            abi.Call.table([{**extent, "batch": 1, "slots": slots.words}]),
            abi.PassRecord.table([{"ports": windows.words}]),
            abi.RowGroup.table([{**rows, "stop": steps, "scratch": scratch, "packed": packed}]),
        )
        TimeLoop(self._module, self._layout, context, abi.Team.table([{"size": 1}]), steps).emit()
