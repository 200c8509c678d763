"""A recurrent node as a layer of a net: its spec, and the origins of its inputs."""

from collections.abc import Iterator
from dataclasses import replace

from recurra.base.caching import cached_property
from recurra.base.checks import Weights
from recurra.loading.axis_tracking import FIRST_OPEN_SIZE, Arrangement, Shapes, followed, rearranges
from recurra.loading.dataflow import (
    REARRANGEMENTS,
    RESHAPES,
    Edge,
    RecurrentNode,
    Vertex,
    traced_back,
    upstream,
)
from recurra.stack.spec import Spec

LAYOUTS = {"time_major": "tn", "batch_major": "nt"}
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_REPEATING = frozenset({"Expand", "Tile", "ConstantOfShape"})
_COPYING = REARRANGEMENTS | _REPEATING | {"CastLike", "Slice", "StridedSlice", "Split", "Gather"}


class GraphLayer:
    def __init__(self, node: RecurrentNode, shapes: Shapes) -> None:
        self.node, self._shapes = node, shapes
        self.y = node.vertex.outputs[0] if node.y_axes else None
        self.absorbed = {node.vertex}  # the nodes whose work a net does; grows as they are found

    @cached_property
    def described(self) -> tuple[Spec, Weights] | ValueError:
        try:
            spec, weights = self.node.describe()
        except (ValueError, TypeError) as error:
            return ValueError(f"its node {self.node.name!r} cannot be a net: {error}")
        if spec.directions == 2 and self._sums_directions():
            spec = replace(spec, merge="sum")
        return spec, weights

    @property
    def net(self) -> tuple[Spec, Weights]:
        if isinstance(self.described, ValueError):
            raise self.described
        return self.described

    @cached_property
    def source(self) -> tuple[Edge | None, list[Vertex]]:
        """What the input is a rearrangement of, and by which nodes. None of them rounds it."""
        exact = rearranges(self.net[0].dtype, "float64", self.net[0].compute_dtype)
        return traced_back(self.node.x, exact) if self.node.x else (None, [])

    def continues(self, lower: "GraphLayer") -> bool:
        """Whether this is what a stack does with the output of `lower`, its source."""
        below, spec = lower.net[0], self.net[0]
        x = followed(lower._output, self.source[1], self._shapes)
        return (
            x is not None
            and x.is_laid_out(*self.node.x_axes[:2], lower._vector)
            and spec.input_size == below.output_size
            and replace(spec, input_size=below.input_size, layout=below.layout) == below
            and self._lengths == lower._lengths
        )

    def input_layout(self) -> str | None:
        """The layout in which a net reads the source as the node does, if there is one."""
        (source, chain), own = self.source, self.net[0].layout
        shape = self._shapes.of(source) if source else ()
        if len(shape) == 2:  # a net takes [steps, width] for one row
            x = followed(Arrangement.of("tv", shape), chain, self._shapes)
            return own if x and x.is_laid_out(*self.node.x_axes) else None
        fitting = {}
        for layout, axes in LAYOUTS.items():
            x = followed(Arrangement.of(axes + "v", shape), chain, self._shapes)
            if x and x.is_laid_out(*self.node.x_axes):
                fitting[layout] = x.order == self.node.x_axes  # tells, if steps and rows are both 1
        return max(fitting, key=lambda layout: (fitting[layout], layout == own), default=None)

    def gives_output_as(self, layout: str) -> bool:
        """False if the model returns this layer's sequence, but never as a net of `layout` does."""
        axes, verdicts = (*LAYOUTS[layout], self._vector), []
        for edge, y in self._rearranged_outputs():
            if edge.is_output and y != self._output:  # the node's own layout is no surprise
                in_order = y is not None and y.has_order("".join(axes))
                verdicts.append(y and (y.is_laid_out(*axes) if len(y.shape) == 3 else in_order))
        return any(verdicts) or not verdicts

    def caveats(self, data: set[Edge]) -> Iterator[str]:
        """What the node is given that a net does not hold. `data` is all that x comes from."""
        yield from self.node.caveats
        origins = {self._state_origin(k, data) for k in range(len(self.node.states))}
        if "computed" in origins:
            yield "starts from a state that the model computes, and a net from zeros: pass `state`"
        elif "constant" in origins:
            yield (
                "starts from a constant state that is not zero, which a net does not hold: "
                "pass it as `state`"
            )
        if isinstance(lengths := self._lengths, tuple):
            yield "has constant sequence lengths, which a net does not hold: pass them as `lengths`"
        elif lengths and not lengths.is_input:
            yield "has sequence lengths that the model supplies: pass them as `lengths`"

    @cached_property
    def state_sources(self) -> set[Edge]:
        return upstream(self.node.states)

    @property
    def _vector(self) -> str:
        return "dv" if self.net[0].merge == "concat" else "v"

    @property
    def _output(self) -> Arrangement | None:
        return Arrangement.of(self.node.y_axes, self._shapes.of(self.y)) if self.y else None

    def _rearranged_outputs(self) -> Iterator[tuple[Edge, Arrangement | None]]:
        """Every tensor that holds the output sequence; with None where its order is not known."""
        found = {self.y: self._output} if self.y else {}
        pending, passes = list(found), rearranges(*_FLOATS)
        for edge in pending:  # it grows meanwhile
            yield edge, found[edge]
            for vertex in filter(passes, edge.consumers):
                if vertex.input(0) is edge and (result := vertex.outputs[0]) not in found:
                    y = followed(found[edge], [vertex], self._shapes)
                    if vertex.kind != "ReduceSum" or vertex in self.absorbed:
                        found[result] = y
                        pending.append(result)

    def _sums_directions(self) -> bool:
        """Whether a sum of the directions is the only use of the output."""
        edge, y, seen = self.y, self._output, set()
        while edge and y and not edge.is_output and edge not in seen:
            seen.add(edge)
            users = [user for user in edge.consumers if user.kind != "Shape"]
            if len(users) != 1 or not rearranges(*_FLOATS)(users[0]):
                break
            edge, y = users[0].outputs[0], y.after(users[0], self._shapes)
            if y and "d" not in y.order:
                self.absorbed.add(users[0])
                return True
        return False

    @cached_property
    def _lengths(self) -> Edge | tuple[int, ...] | None:
        """The tensor that they come from, or their constant values. None if every row is whole."""
        if not (self.node.lengths and self.node.x):
            return None
        sizes = dict(zip(self.node.x_axes, self._shapes.of(self.node.x), strict=False))
        repeated, _ = traced_back(self.node.lengths, lambda v: v.kind in RESHAPES | _REPEATING)
        source, _ = traced_back(self.node.lengths, lambda v: v.kind in RESHAPES)
        if not (values := self._shapes.integers(repeated)):
            return source
        steps = sizes.get("t", 0)
        # Converters read the steps off any tensor that has them, even across other operators.
        is_open = min(steps, *values) > FIRST_OPEN_SIZE and sizes.get("n") not in values
        return None if set(values) == {steps} or is_open else values

    def _state_origin(self, index: int, data: set[Edge]) -> str:
        """Gives "constant" (not zero), "computed", or "" for zeros and the model's own inputs."""
        carried = self.node.final_states[index : index + 1]  # by a loop, from the step before
        origin, pending, seen = "", [self.node.states[index]], {None, *carried}
        while pending:
            if (edge := pending.pop()) is None or edge in seen:
                continue
            seen.add(edge)
            vertex = edge.producer
            if edge.copies:
                pending += edge.copies
            elif vertex and (vertex.kind in _COPYING or vertex.kind == "Concat"):
                self.absorbed.add(vertex)
                pending += vertex.inputs if vertex.kind == "Concat" else vertex.inputs[:1]
            elif (array := edge.constant()) is not None:
                origin = "constant" if array.any() else origin
            elif not edge.is_input or edge in data:
                return "computed"
        return origin
