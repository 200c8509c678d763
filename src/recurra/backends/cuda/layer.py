"""Queues one layer's work: hoisted kernels and products, the time loop, the weights' gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from recurra.backends.cuda import source
from recurra.backends.cuda.arguments import Arguments, DeviceCall, PassArrays
from recurra.backends.cuda.device import DeviceArray
from recurra.backends.cuda.geometry import BlockTeam, Precision
from recurra.backends.cuda.plan import passes_at_once, team_count
from recurra.backends.cuda.products import HostProduct, Piece
from recurra.backends.cuda.segments import Segment, Segmented, SpecialPorts
from recurra.backends.cuda.source import Routine
from recurra.graph.stage import Section
from recurra.graph.step import Step

Action = Callable[[int], None]  # takes the turn


@functools.lru_cache(maxsize=256)
def segmented(step: Step, ports: SpecialPorts, persistent: bool) -> Segmented:
    return Segmented(step, ports, persistent)


class LayerKernels:
    """The kernels of a step. Without a `team`, the loop is stepwise."""

    def __init__(
        self,
        step: Step,
        ports: SpecialPorts,
        precision: Precision,
        team: BlockTeam | None,
        batch: int,
    ) -> None:
        self._team, self._work = team, segmented(step, ports, team is not None)
        loop, carries = self._work.loop, self._work.step.carries
        self.scratch = self._work.scratch
        self.routines = {
            segment: source.records(segment, precision)
            for segment in self._work.segments
            if segment.stores and segment not in (loop[0], loop[-1])
        }
        if carries and team:
            self.routines[loop[0]] = source.persistent(loop[0], carries, team, batch)
        elif carries:
            self.routines[loop[0]] = source.stepwise(loop[0], loop[-1], carries, precision)

    def run(self, call: DeviceCall, passes: Sequence[PassArrays]) -> None:
        for segment in self._work.segments:
            if segment.section != Section.LOOP and call.records:
                for action in self._actions(segment, passes, call.steps * call.batch):
                    action(0)
            elif segment is self._work.loop[0] and segment in self.routines:
                self._run_loop(call, passes)
        for pass_ in passes if call.records else ():
            for piece in self._work.gradients:
                _add_gradient(pass_, piece)

    def _run_loop(self, call: DeviceCall, passes: Sequence[PassArrays]) -> None:
        head, *others = self._work.loop
        if self._team:
            for launch in self._actions(head, passes, call.batch):
                launch(0)
            return
        actions = [
            a for one in (head, *others[:-1]) for a in self._actions(one, passes, call.batch)
        ]
        for turn in range(call.steps):
            for action in actions:
                action(turn)
        for launch in _launches(self.routines[head], passes, call.batch):
            launch(call.steps)

    def _actions(self, segment: Segment, passes: Sequence[PassArrays], rows: int) -> list[Action]:
        actions = (
            _launches(self.routines[segment], passes, rows) if segment in self.routines else []
        )
        if product := segment.then:
            turns = 2 if segment.section == Section.LOOP else 1
            actions += [
                _product(s, product, piece, turns) for s in passes for piece in product.pieces
            ]
        return actions


def _launches(routine: Routine, passes: Sequence[PassArrays], rows: int) -> list[Action]:
    """Both directions at once, unless they do not fit or one adds to what the other writes."""
    team, hardware = routine.layout.team, passes[0].call.device.launcher.hardware
    ports = {array.name for array in routine.arrays if array.kind == "port"}
    ports &= {target.name for target, _ in passes[0].one.step.outputs}
    adds = any(pass_.one.windows[port].add for pass_ in passes for port in ports)
    if adds or passes_at_once(team, hardware, len(passes)) == 1:
        return [_launch(routine, [pass_], rows) for pass_ in passes]
    return [_launch(routine, passes, rows)]


def _launch(routine: Routine, passes: Sequence[PassArrays], rows: int) -> Action:
    device, layout = passes[0].call.device, routine.layout
    launcher, stream = device.launcher, device.stream()
    teams = team_count(layout.team, launcher.hardware, rows, len(passes))
    exchange = None
    if layout.global_bytes:
        exchange = device.zeros((teams * len(passes) * layout.global_bytes // 4,), "float32")
    arguments = Arguments(passes, routine.arrays, exchange)
    grid = teams * layout.team.blocks, len(passes)
    return lambda turn: launcher.launch(routine.kernel, grid, arguments.at(turn), stream)


def _block(weight: DeviceArray, piece: Piece) -> DeviceArray:
    _, row, column = piece.block
    if piece.by_column is None:
        return weight[row : row + piece.height]
    if tuple(weight.shape) == (piece.height, piece.width):
        return weight
    return weight[row : row + piece.height, column : column + piece.width]


def _product(pass_: PassArrays, product: HostProduct, piece: Piece, turns: int) -> Action:
    assert piece.by_column
    matrix = _block(pass_.call.weights[piece.block.name + pass_.one.suffix], piece)
    operands = []
    for turn in range(turns):
        by_row = pass_.columns(piece.by_row, piece.height, turn)
        by_column = pass_.columns(piece.by_column, piece.width, turn)
        transposed = product.transposed
        operands.append(
            (by_column, by_row, matrix) if transposed else (by_row, by_column, matrix.T)
        )
    return lambda turn: pass_.call.device.multiply(*operands[turn % turns], piece.add)


def _add_gradient(pass_: PassArrays, piece: Piece) -> None:
    device = pass_.call.device
    target = _block(pass_.call.gradients[piece.block.name + pass_.one.suffix], piece)
    left = pass_.columns(piece.by_row, piece.height)
    if piece.by_column is None:
        device.add_column_sums(target, left)
    else:
        device.multiply(target, left.T, pass_.columns(piece.by_column, piece.width), True)
