"""Compiled kernels, and the tables through which the driver finds a schedule's."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections import Counter
from typing import Any

import numpy as np

from recurra.backends.cpu import abi, plan
from recurra.backends.cpu.hardware import Hardware
from recurra.backends.cpu.kernel import time_loop
from recurra.backends.cpu.kernel.layout import KernelLayout, Variant
from recurra.base.caching import cached_property
from recurra.graph.nodes import OpNode
from recurra.graph.operations import Cost, Op
from recurra.graph.stage import Section
from recurra.graph.step import Step
from recurra.jit.library import JitLibrary
from recurra.stack.schedule import Pass, Schedule, Window, plain_ports

_FUNCTION_WORK, _CHEAP_WORK = 10, 2  # an element-wise operation, in multiply-adds
_LEAST_WORK = 1000  # the smallest step still waits for the latency of its operations


class CpuKernel:
    def __init__(self, step: Step, dtype: str, hardware: Hardware, variant: Variant) -> None:
        self.layout, self._target = KernelLayout(step, dtype, hardware, variant), hardware.target
        self._identity = step.digest, dtype, hardware.isa, hardware.l2_bytes, variant
        self._label = f"a {dtype} {hardware.isa.name} kernel of {len(step.nodes)} operations"

    @cached_property
    def library(self) -> JitLibrary:
        code = functools.partial(time_loop.generate, self.layout)
        return JitLibrary(self._label, self._identity, self._target, code, time_loop.ENTRIES)


_kernels: weakref.WeakValueDictionary[Any, CpuKernel] = weakref.WeakValueDictionary()


def _kernel(schedule: Schedule, one: Pass, hardware: Hardware, **choices: Any) -> CpuKernel:
    rest = schedule.dtype, hardware, Variant.of(schedule, one)._replace(**choices)
    key = one.step.digest, *rest
    return _kernels.get(key) or _kernels.setdefault(key, CpuKernel(one.step, *rest))


def tape_width(schedule: Schedule, hardware: Hardware) -> int:
    """Elements for each step of each row. Nothing is compiled to tell."""
    kernels = [_kernel(schedule, one, hardware) for one in schedule.passes]
    return sum(kernel.layout.strides["tape"] for kernel in kernels)


def _work(layout: KernelLayout, nodes: list[OpNode]) -> int:
    def per_unit(node: OpNode) -> int:
        if node.op is Op.PRODUCT:
            return sum(operand.width for operand in node.args)
        return _CHEAP_WORK if node.op.cost is Cost.CHEAP or not node.args else _FUNCTION_WORK

    return sum(layout.vectors(node.width) * layout.lanes * per_unit(node) for node in nodes)


def problem(schedule: Schedule, layouts: list[KernelLayout]) -> plan.Problem:
    def work(layout: KernelLayout) -> int:
        outer = sum(math.prod(f.width for f in g.factors) for g in layout.step.gradients)
        return _work(layout, layout.step.nodes) + outer

    largest = max(layouts, key=work)
    loop = [node for stage in largest.sections[Section.LOOP] for node in stage.nodes]
    adds = any(
        one.windows[output.target.name].add
        for one in schedule.passes
        for output in one.step.outputs
    )
    return plan.Problem(
        passes=len(layouts),
        siblings=max(Counter(one.layer for one in schedule.passes).values()),
        independent=not adds,
        work=max(work(largest), _LEAST_WORK),
        recurrent_work=_work(largest, loop),
        weight_bytes=max(layout.weight_bytes for layout in layouts),
        recurrent_bytes=max(layout.recurrent_bytes for layout in layouts),
        splittable=all(layout.splittable for layout in layouts),
    )


class KernelTable:
    """A schedule in native form. A call's slots are the fixed ones, buffers, weights, gradients.

    `choices` are fields of `Variant`.
    """

    def __init__(self, schedule: Schedule, hardware: Hardware, **choices: Any) -> None:
        passes = schedule.passes
        self._kernels = [_kernel(schedule, one, hardware, **choices) for one in passes]
        self.layouts = layouts = [kernel.layout for kernel in self._kernels]
        windows = [
            [one.windows.get(port) or Window(port) for port in layout.ports]
            for one, layout in zip(passes, layouts, strict=True)
        ]
        used = dict.fromkeys(window.buffer for window in itertools.chain(*windows))
        states = list(dict.fromkeys(carry.leaf.attr.name for carry in passes[0].step.carries))
        self.buffers = list(dict.fromkeys([*plain_ports(states), *used]))
        self.weights = [p.name + one.suffix for one in passes for p in one.step.parameters]
        self.gradients = {  # sizes
            g.target.name + one.suffix: math.prod(layout.parameters[g.target.name][1])
            for one, layout in zip(passes, layouts, strict=True)
            for g in one.step.gradients
        }
        self.partial_offsets = _starts(self.gradients)
        self.partial_size = sum(self.gradients.values())
        self.partial_bytes = self.partial_size * layouts[0].itemsize
        names = [*abi.Fixed, *self.buffers, *(("weight", name) for name in self.weights)]
        slot = {name: k for k, name in enumerate([*names, *(("d", n) for n in self.gradients)])}

        pairs = sorted(zip(passes, layouts, strict=True), key=lambda pair: pair[0].index)
        tape_starts = _starts({one: layout.strides["tape"] for one, layout in pairs})
        self.scratch_stride = (
            max(a.scratch()[1] * a.itemsize for a in layouts) // 4096 * 4096 + 8192
        )
        self.problem = problem(schedule, layouts)

        libraries = [kernel.library for kernel in self._kernels]
        self._memory: list[object] = [libraries]  # all that the tables point to
        self.packed_bytes, in_layer, records = 0, Counter[int](), []
        self.packed_offsets: list[int] = []
        for one, layout, library, own in zip(passes, layouts, libraries, windows, strict=True):
            ports = [encoded_port(window, slot[window.buffer]) for window in own]
            parameters = [
                abi.ParameterRecord.encode(
                    slot=slot["weight", name],
                    gradient_slot=slot.get(("d", name), 0),
                    partial_offset=self.partial_offsets.get(name, 0),
                )
                for name in (p.name + one.suffix for p in one.step.parameters)
            ]
            records.append(
                abi.PassRecord.encode(
                    **library.addresses,
                    layer=one.layer,
                    index=one.index,
                    siblings=self.problem.siblings,
                    reverse=one.reverse,
                    descending=one.descending,
                    packed_offset=self.packed_bytes,
                    transient_offset=in_layer[one.layer],
                    tape_start=tape_starts[one],
                    ports=self._keep(ports),
                    parameters=self._keep(parameters),
                    scalars=self._keep(
                        [np.float64(one.scalars[n]).tobytes() for n in layout.scalars]
                    ),
                )
            )
            self.packed_offsets.append(self.packed_bytes)
            self.packed_bytes += layout.packed_bytes
            in_layer[one.layer] += layout.packed_bytes
        self.transient_bytes = max(in_layer.values())
        self.address = self._keep(records)

    def _keep(self, records: list[bytes]) -> int:
        self._memory.append(array := np.frombuffer(b"".join(records), np.uint64))
        return array.ctypes.data


def encoded_port(window: Window, slot: int) -> bytes:
    _, offset, add, pad, fill, keep = window
    bits = int(np.float64(fill).view(np.uint64))
    return abi.PortRecord.encode(slot=slot, offset=offset, add=add, pad=pad, fill=bits, keep=keep)


def _starts(sizes: dict[Any, int]) -> dict[Any, int]:
    return dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
