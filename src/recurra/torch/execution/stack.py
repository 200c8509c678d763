"""Per-layer cache: the Spec, its schedules and its compiled programs."""

import functools
import logging
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recurra.backends import dispatch
from recurra.backends.dispatch import vendor
from recurra.backends.interface import NumpyProgram
from recurra.base.caching import cached_property
from recurra.graph.derive import gradient_port
from recurra.graph.operations import Op
from recurra.graph.step import Y, history_port
from recurra.graph.trace import X, input_port
from recurra.stack import schedule
from recurra.stack.schedule import Schedule, final_port, initial_port
from recurra.stack.spec import fixed_inputs, has_axes
from recurra.torch.execution.description import on_gpu, parse, weight_names

logger = logging.getLogger("recurra")
Shape = tuple[int, ...]


class GradientTarget(NamedTuple):
    """Where a backward schedule leaves an operand's gradient."""

    port: str
    added_to: bool  # so it must start as zeros
    is_weight: bool


class Stack:
    """A layer in one mode, dtype and layout. Ports are listed in the order of a `LayerCall`."""

    def __init__(
        self, description: str, training: bool, history: bool, double: bool, packed: bool
    ) -> None:
        self.key = description, training, history
        self.training, self.history, self.packed = training, history, packed
        self.device, self.backend, self.algorithm, self.recompute, spec = parse(
            description,
            dtype="float64" if double else "float32",
            layout="packed" if packed else "time_major",
        )
        if packed and spec.output_len:
            raise ValueError("output_len cannot be used with a PackedSequence: pass lengths=")
        self.spec, self.array_dtype = spec, np.dtype(spec.compute_dtype)
        self.dtype: torch.dtype = getattr(torch, spec.compute_dtype)  # of the tape and the state
        self.has_axes = has_axes(spec)
        on_kernels = self.backend in ("auto", "cpu") and not dispatch.missing("cpu")
        self.takes_addresses = on_kernels and not self.has_axes
        self.operator = (vendor.mode(spec) or "").lower()  # ATen's for this cell, if it has one
        self.label = f"recurra::{self.operator or 'recurrent'}"  # for the profiler
        self.passes = spec.num_layers * spec.directions
        self.sequence_ports = (X, *map(input_port, spec.inputs))
        self.sequence_sizes = (spec.input_size, *spec.inputs.values())
        # The operands that have no steps. They lie as a state of one pass does.
        self.fixed = [self.sequence_ports.index(input_port(name)) for name in fixed_inputs(spec)]
        self.weight_names = weight_names(spec)
        self.weight_shapes = [spec.parameters[name].shape for name in self.weight_names]
        self.declared_weights = [  # the place and shape of each, in the spec's order
            (self.weight_names.index(name), each.shape) for name, each in spec.parameters.items()
        ]
        self.first_weight = len(self.sequence_ports)
        self.first_state = self.first_weight + len(self.weight_names)

        states = [state.name for state in spec.states]
        histories = [history_port(name) for name in states if history]
        self.initial_ports = [initial_port(name) for name in states]
        self.operand_ports = (*self.sequence_ports, *self.weight_names, *self.initial_ports)
        self.buffer_operands = [
            *enumerate(self.sequence_ports),
            *enumerate(self.initial_ports, self.first_state),
        ]
        self.result_ports = (Y, *map(final_port, states), *histories)
        self.cotangent_ports = (
            gradient_port(Y),
            *(initial_port(gradient_port(name)) for name in states),
            *map(gradient_port, histories),
        )
        gradient_ports = (
            *map(gradient_port, self.sequence_ports),
            *self.weight_names,
            *(final_port(gradient_port(name)) for name in states),
        )
        self.gradient_targets = [
            GradientTarget(port, 0 < k < self.first_state, port in self.weight_names)
            for k, port in enumerate(gradient_ports)
        ]

        # Without masks, training and evaluation share one schedule and so one program.
        plain = schedule.inference(spec, False, history)
        noisy = schedule.inference(spec, training, history)
        self.random = any(n.op is Op.NOISE for one in noisy.passes for n in one.step.nodes)
        self.schedule = noisy if self.random else plain
        self._backward: dict[tuple[bool, ...], Schedule] = {}
        self._programs: dict[Schedule, NumpyProgram] = {}
        self._reported: set[str] = set()

    @cached_property
    def on_gpu(self) -> "Stack":
        """This stack once the cuda back end is chosen for it."""
        description, training, history = self.key
        return stack_of(on_gpu(description), training, history, False, self.packed)

    @cached_property
    def taping_schedule(self) -> Schedule:
        return schedule.training(self.schedule, recompute=self.recompute).forward

    def backward_schedule(self, needed: tuple[bool, ...]) -> Schedule:
        """What gives the gradients of just the `needed` operands."""
        if needed not in self._backward:
            pairs = zip(self.operand_ports[: self.first_state], needed, strict=False)
            frozen = frozenset(port for port, need in pairs if not need)
            training = schedule.training(self.schedule, frozen, recompute=self.recompute)
            self._backward[needed] = training.backward
        return self._backward[needed]

    @cached_property
    def inference(self) -> NumpyProgram:
        return self.program(self.schedule)

    @cached_property
    def taping(self) -> NumpyProgram:
        return self.program(self.taping_schedule)

    def program(self, schedule: Schedule) -> NumpyProgram:
        """For data on the CPU."""
        if schedule not in self._programs:
            self._programs[schedule] = dispatch.program(schedule, self.backend, self.algorithm)
        return self._programs[schedule]

    def initial_states(self, like: Tensor, batch: int) -> list[Tensor]:
        """The declared ones."""
        declared, sizes = self.schedule.passes[0].step.initial.values(), self.spec.state_sizes
        return [
            like.new_full((self.passes, batch, size), value)
            if isinstance(value, float)
            else like.new_tensor(value.tolist()).repeat(self.passes, batch, 1)
            for value, size in zip(declared, sizes, strict=True)
        ]

    def is_per_step(self, result: int) -> bool:
        """Such a result's cotangent cannot be absent, as a final state's can."""
        return not 0 < result <= len(self.initial_ports)

    def report(self, route: str, reason: str, slow: bool = False) -> None:
        """Says, once, why calls do not run on Recurra's CPU kernels."""
        if reason not in self._reported:
            self._reported.add(reason)
            message = f"{self.spec.cell!r} runs on {route}: {reason}"
            logger.info(message)
            if slow:
                warnings.warn(message, RuntimeWarning, stacklevel=2)


stack_of = functools.lru_cache(maxsize=1024)(Stack)


def stack_for(description: str, training: bool, history: bool, x: Tensor, packed: bool) -> Stack:
    return stack_of(description, training, history, x.dtype is torch.float64, packed)
