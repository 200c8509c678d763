"""One call's arrays, and their packing into the structures of `kernels/arguments.cu`."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from recurra.backends.cuda.device import LENGTHS, OFFSETS, SEED, Device, DeviceArray
from recurra.backends.cuda.geometry import Precision
from recurra.backends.cuda.places import Location, Source, tape_columns
from recurra.stack.schedule import RESET, TAPE, Pass

_HEADER, _TURN = struct.Struct("=5Q2i"), struct.Struct("=q")
_PASS, _ARRAY = struct.Struct("=4i"), struct.Struct("=Q2if2h")
_LARGEST_FLOAT = 3.4028235677973366e38  # and all above it rounds to infinity


def argument_bytes(arrays: int) -> int:
    return _HEADER.size + _TURN.size + 2 * (_PASS.size + arrays * _ARRAY.size)


@dataclass(frozen=True)
class DeviceCall:
    device: Device
    precision: Precision
    steps: int
    batch: int
    records: int  # the rows of a per-step array
    buffers: Mapping[str, DeviceArray]
    weights: Mapping[str, DeviceArray]
    gradients: Mapping[str, DeviceArray]

    def address(self, buffer: str) -> int:
        return self.device.address(self.buffers[buffer]) if buffer in self.buffers else 0


class PassArrays:
    """One pass of one call, with its scratch."""

    def __init__(
        self, call: DeviceCall, one: Pass, tape_start: int, scratch: Mapping[Source, int]
    ) -> None:
        self.call, self.one, self._tape_start = call, one, tape_start
        self._scratch = {
            source: call.device.empty(
                (call.records if source.kind == "records" else 2 * call.batch, width),
                "float32" if source.wide else call.precision.dtype,
            )
            for source, width in scratch.items()
        }

    def columns(self, place: Location, width: int, turn: int = 0) -> DeviceArray:
        """A matrix for the host, of all records or of one turn's rows."""
        source, column, batch = place.source, place.column, self.call.batch
        if source.kind == "port":
            window = self.one.windows[source.name]
            buffer, column = self.call.buffers[window.buffer], column + window.offset
            array = buffer.reshape(-1, buffer.shape[-1])
        else:
            array = self._scratch[source]
        if source.kind == "turns":
            array = array[turn % 2 * batch : (turn % 2 + 1) * batch]
        return array if width == array.shape[1] else array[:, column : column + width]

    def packed(self, sources: Sequence[Source]) -> bytes:
        one = self.one
        head = _PASS.pack(one.layer, one.index, one.reverse, one.descending)
        return head + b"".join(map(self._array, sources))

    def _array(self, source: Source) -> bytes:
        call, one, size = self.call, self.one, self.call.precision.bytes
        keep, fill, add, pad = 0, 0.0, False, source.zero_padded
        if source.kind == "port":
            buffer, offset, add, pad, fill, keep = one.windows[source.name]
            base, stride = call.address(buffer) + offset * size, call.buffers[buffer].shape[-1]
            fill = fill if abs(fill) < _LARGEST_FLOAT else fill * float("inf")
        elif source.kind == "state":
            base = call.address(source.name)
            stride = call.buffers[source.name].shape[-1] if base else 0
            base += one.index * call.batch * stride * size
        elif source.kind == "weight":
            weight = call.weights[source.name + one.suffix]
            stride = weight.shape[-1]
            base = call.device.address(weight) + (source.row * stride + source.column) * size
        elif source.kind == "scalar":
            base, stride, fill = 0, 0, one.scalars[source.name]
        elif source.kind == "tape":
            base = call.address(TAPE) + self._tape_start * call.records * 4
            stride = tape_columns(one.step)[-1]
        else:
            array = self._scratch[source]
            base, stride = call.device.address(array), array.shape[1]
        stride *= 4 if source.wide else size
        return _ARRAY.pack(base, stride, min(keep, call.steps), fill, add, pad)


class Arguments:
    """Those of a launch of one or two passes. Only the turn changes from launch to launch."""

    def __init__(
        self, passes: Sequence[PassArrays], sources: Sequence[Source], exchange: DeviceArray | None
    ) -> None:
        call = passes[0].call
        self._exchange = exchange  # or their memory could be lent again before the launch
        pointers = [call.address(name) for name in (LENGTHS, OFFSETS, SEED, RESET)]
        pointers.append(0 if exchange is None else call.device.address(exchange))
        self._header = _HEADER.pack(*pointers, call.steps, call.batch)
        packed = [pass_.packed(sources) for pass_ in passes]
        self._passes = packed[0] + packed[-1]

    def at(self, turn: int) -> bytes:
        return self._header + _TURN.pack(turn) + self._passes
