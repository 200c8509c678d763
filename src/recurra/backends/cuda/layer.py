"""One layer's kernels, and the Python function that is generated to queue its work.

Python's time comes on top of a small layer's kernels, so all that can be is worked out ahead. The
function holds for any number of steps. That of an LSTM in inference is, in short:

    a0_at = address(a0 := device.empty((records, 1024), 'float16'))
    a1_at = address(a1 := buffers['x'])
    ...
    if records:
        multiply((records, 1024, 256), (a0_at, a1_at, a2_at), (1024, 256, 256), ...)
    teams = min(-(-batch // 8), 528)
    launch(kernel0, (teams * 8, 1), pack0(*common, 0, steps, batch, turn, ..., a0_at, ...), stream)
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from recurra.backends.cuda import source
from recurra.backends.cuda.arguments import Matrix, PassArrays, Variables, arguments
from recurra.backends.cuda.cell import Lines
from recurra.backends.cuda.geometry import BlockTeam, Precision
from recurra.backends.cuda.hardware import Gpu
from recurra.backends.cuda.plan import passes_at_once, team_limit
from recurra.backends.cuda.products import Piece
from recurra.backends.cuda.segments import Segment, Segmented, SpecialPorts
from recurra.backends.cuda.source import Routine
from recurra.graph.stage import Section
from recurra.graph.step import Step
from recurra.stack.schedule import Pass

# `multiply` is `Cublas.multiply`, and `common` has the addresses of `arguments.COMMON_BUFFERS`.
_PARAMETERS = "device, multiply, stream, steps, batch, records, common, buffers, weights, gradients"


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
        self.work = segmented(step, ports, team is not None)
        loop, carries = self.work.loop, self.work.step.carries
        self.routines = {
            segment: source.records(segment, precision)
            for segment in self.work.segments
            if segment.stores and segment not in (loop[0], loop[-1])
        }
        if carries and team:
            self.routines[loop[0]] = source.persistent(loop[0], carries, team, batch)
        elif carries:
            self.routines[loop[0]] = source.stepwise(loop[0], loop[-1], carries, precision)


class LayerWriter:
    """Writes the function that queues hoisted work, the time loop, and the weights' gradients.

    What comes before the loop writes only scratch and the tape. So if the loop's launch is refused,
    the function of another method can do the layer again from its start.
    """

    def __init__(
        self, kernels: LayerKernels, hardware: Gpu, variables: Variables, passes: Mapping[Pass, int]
    ) -> None:
        """`passes` has the column at which each one's part of the tape starts."""
        self._work, self._routines, self._hardware = kernels.work, kernels.routines, hardware
        self._passes = [PassArrays(variables, *each, self._work.scratch) for each in passes.items()]
        self._variables = variables
        self._constants: dict[str, Any] = {}

    def function(self) -> Callable[..., None]:
        """It takes `_PARAMETERS`."""
        segments, loop = self._work.segments, self._work.loop
        start = segments.index(loop[0])
        lines = _under("if records:", self._segments(segments[:start]))
        if last_turn := self._launches(loop[0]):  # a persistent loop is this launch alone
            lines += _under("for turn in range(steps):", self._segments(loop[:-1]))
            lines += ["turn = steps", *last_turn]
        after = self._segments(segments[start + len(loop) :])
        lines += _under("if records:", after + self._gradients())
        first = "address, launch, turn = device.address, device.launcher.launch, 0"
        text = _under(f"def queue({_PARAMETERS}):", [first, *self._variables.lines, *lines])
        exec(compile("\n".join(text), "<a Recurra layer on a GPU>", "exec"), self._constants)
        function: Callable[..., None] = self._constants["queue"]
        return function

    def _segments(self, segments: Sequence[Segment]) -> Lines:
        lines = []
        for segment in segments:
            lines += self._launches(segment)
            if product := segment.then:
                rows = "batch" if segment.section == Section.LOOP else "records"
                lines += [
                    _product(pass_, piece, product.transposed, rows)
                    for pass_ in self._passes
                    for piece in product.pieces
                ]
        return lines

    def _launches(self, segment: Segment) -> Lines:
        """Both directions at once, unless they do not fit or one adds to what the other writes."""
        if (routine := self._routines.get(segment)) is None:
            return []
        passes, rows = self._passes, "batch" if segment.section == Section.LOOP else "steps * batch"
        ports = {array.name for array in routine.arrays if array.kind == "port"}
        ports &= {target.name for target, _ in passes[0].one.step.outputs}
        adds = any(pass_.one.windows[port].add for pass_ in passes for port in ports)
        if adds or passes_at_once(routine.layout.team, self._hardware, len(passes)) == 1:
            return [line for pass_ in passes for line in self._launch(routine, [pass_], rows)]
        return self._launch(routine, passes, rows)

    def _launch(self, routine: Routine, passes: Sequence[PassArrays], rows: str) -> Lines:
        team, count, k = routine.layout.team, len(passes), len(self._constants) // 2
        layout, fields = arguments(passes, routine.arrays)
        self._constants |= {f"kernel{k}": routine.kernel, f"pack{k}": layout.pack}
        most, exchange = team_limit(team, self._hardware, count), "0"
        if words := count * routine.layout.global_bytes // 4:
            exchange = f"address(exchange := device.zeros((teams * {words},), 'float32'))"
        packed = f"pack{k}(*common, {exchange}, steps, batch, turn, {fields})"
        return [
            f"teams = min(-(-{rows} // {team.rows}), {most})",
            f"launch(kernel{k}, (teams * {team.blocks}, {count}), {packed}, stream)",
        ]

    def _gradients(self) -> Lines:
        lines, sums = [], defaultdict(list)  # an LSTM's two biases share one sum
        for pass_ in self._passes:
            for piece in self._work.gradients:
                if piece.by_column:
                    target = pass_.weight(*piece.block, "gradients")
                    matrices = target, pass_.matrix(piece.by_row), pass_.matrix(piece.by_column)
                    sizes = f"{piece.height}, {piece.width}, records"
                    lines.append(_multiply(sizes, matrices, (True, False), True))
                else:
                    vector = pass_.vector_gradient(piece.block.name, piece.block.row, piece.height)
                    sums[pass_.columns(piece.by_row, piece.height)].append(vector)
        return lines + [f"device.add_column_sums([{', '.join(v)}], {m})" for m, v in sums.items()]


def _under(head: str, body: Lines) -> Lines:
    return [head, *(f"    {line}" for line in body)] if body else []


def _product(pass_: PassArrays, piece: Piece, transposed: bool, rows: str) -> str:
    assert piece.by_column
    result, operand, width, depth = piece.by_row, piece.by_column, piece.height, piece.width
    if transposed:
        result, operand, width, depth = operand, result, depth, width
    matrices = pass_.matrix(result), pass_.matrix(operand), pass_.weight(*piece.block)
    return _multiply(f"{rows}, {width}, {depth}", matrices, (False, not transposed), piece.add)


def _multiply(
    sizes: str, matrices: Sequence[Matrix], transposed: tuple[bool, bool], add: bool
) -> str:
    addresses, strides = zip(*matrices, strict=True)
    return f"multiply(({sizes}), ({', '.join(addresses)}), {strides}, {transposed}, {add})"
