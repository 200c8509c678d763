"""Joins the recurrent nodes of a model's graph into stacks, and says what a stack leaves out."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from recurra.base.limits import MAX_LAYERS, checked_size
from recurra.loading.axis_tracking import Shapes
from recurra.loading.dataflow import (
    REARRANGEMENTS,
    RESHAPES,
    Dataflow,
    Edge,
    Vertex,
    data_inputs,
    traced_back,
    upstream,
)
from recurra.loading.layers import GraphLayer
from recurra.loading.selection import Selection, chosen, listing, stacks_by_name, summary
from recurra.stack.spec import moved_to


def read(graph: Dataflow, prefix: str | None, depth: int | None) -> Selection:
    """The stack that starts at the chosen node, or its first `depth` layers."""
    depth = None if depth is None else checked_size("num_layers", depth, MAX_LAYERS)
    by_name, listed = stacks(graph)
    firsts = [stack[0].described for stack in by_name.values()]
    refusals = [one for one in firsts if isinstance(one, ValueError)]
    if prefix is None and len(refusals) == len(firsts):  # there is nothing to choose from
        raise refusals[0]
    return _joined(graph, by_name[chosen(prefix, listed, by_name)][:depth])


def stacks(graph: Dataflow) -> tuple[dict[str, list[GraphLayer]], dict[str, str]]:
    """The stack that starts at each node; and a summary of those that are no part of another."""
    if not graph.recurrent:
        raise ValueError("it has no RNN, GRU or LSTM node")
    shapes = Shapes(graph.recurrent)
    layers = [GraphLayer(node, shapes) for node in graph.recurrent]
    above = _links(layers)
    by_name = stacks_by_name({layer: layer.node.name for layer in layers}, above)
    listed: dict[str, str] = {}
    for name, stack in by_name.items():
        if stack[0] not in above.values() and not any(_same(stack, by_name[n]) for n in listed):
            listed[name] = summary(stack[0].described, len(stack))
    if not listed:
        raise ValueError("its recurrent nodes form a cycle")
    return by_name, listed


def _links(layers: Sequence[GraphLayer]) -> dict[GraphLayer, GraphLayer]:
    """The next layer of each that has just one."""
    usable = {one.y: one for one in layers if one.y and not isinstance(one.described, ValueError)}
    below: dict[GraphLayer, GraphLayer] = {}
    found = defaultdict(list)
    for upper in usable.values():
        if (source := upper.source[0]) in usable and upper.continues(lower := usable[source]):
            stack = [lower]
            while stack[-1] in below and len(stack) < len(layers):
                stack.append(below[stack[-1]])
            # A decoder that starts from its encoder's results is no further layer of it.
            if all(upper.state_sources.isdisjoint(one.node.vertex.outputs) for one in stack):
                below[upper] = lower
                found[lower].append(upper)
    return {lower: uppers[0] for lower, uppers in found.items() if len(uppers) == 1}


def _joined(graph: Dataflow, stack: Sequence[GraphLayer]) -> Selection:
    first, last = stack[0], stack[-1]
    spec = replace(first.net[0], num_layers=len(stack))
    data = upstream([first.node.x])
    caveats = [(layer, caveat) for layer in stack for caveat in layer.caveats(data)]
    if (source := first.source[0]) and source.is_input:  # the net takes the model's own input
        layout = first.input_layout()
        spec = replace(spec, layout=layout or spec.layout)
        axes = "batch, steps" if spec.layout == "batch_major" else "steps, batch"
        if not layout:
            caveat = f"reads the model's input rearranged; the net takes [{axes}, input]"
            caveats.append((first, caveat))
        elif not last.gives_output_as(layout):
            caveat = f"has its output rearranged by the model; the net gives [{axes}, output]"
            caveats.append((last, caveat))
    weights = {
        moved_to(k, name): array
        for k, layer in enumerate(stack)
        for name, array in layer.net[1].items()
    }
    warnings = [f"the node {layer.node.name!r} {caveat}" for layer, caveat in caveats]
    return Selection(spec, weights, warnings, list(_left_out(graph, stack)))


def _left_out(graph: Dataflow, stack: Sequence[GraphLayer]) -> Iterator[str]:
    """The operators that work on the model's data and are no part of the net, by their place."""
    edges = upstream(edge for v in graph.vertices for edge in (*v.inputs, *v.outputs))
    fed = _downstream(edges, (edge for edge in edges if edge.is_input))
    before = upstream(e for one in stack for e in (one.node.x, *one.node.vertex.inputs))
    after = _downstream(edges, (edge for one in stack for edge in one.node.vertex.outputs))
    absorbed = {vertex for layer in stack for vertex in (*layer.absorbed, *layer.source[1])}
    finals = {edge for layer in stack for edge in layer.node.final_states}
    lengths = upstream(layer.node.lengths for layer in stack)

    def is_plumbing(vertex: Vertex) -> bool:
        if vertex.kind == "Concat":  # of the layers' final states, which a net joins too
            parts = (traced_back(e, lambda v: v.kind in RESHAPES) for e in vertex.inputs if e)
            return all(part in finals for part, _ in parts)
        if vertex.kind == "Cast" and (result := vertex.outputs[0]) not in lengths:
            return "float" in vertex.attributes["dtype"] and result is not stack[0].source[0]
        return vertex.kind in REARRANGEMENTS

    places: dict[str, Counter[str]] = {place: Counter() for place in ("before", "after", "beside")}
    for vertex in graph.vertices:
        if vertex in absorbed or fed.isdisjoint(vertex.outputs) or is_plumbing(vertex):
            continue
        place = "beside" if before.isdisjoint(vertex.outputs) else "before"
        places[place if after.isdisjoint(vertex.outputs) else "after"][vertex.op_type] += 1
    for place, counts in places.items():
        if names := [f"{n} x {name}" if n > 1 else name for name, n in counts.items()]:
            yield f"the operators {place} them: {listing(names)}"


def _downstream(edges: Collection[Edge], starts: Iterable[Edge]) -> set[Edge]:
    """`starts`, and those of `edges` that depend on their elements."""
    users = defaultdict(list)
    for edge in edges:
        for source in (*edge.copies, *data_inputs(edge.producer)):
            users[source].append(edge)
    found, pending = set(), list(starts)
    while pending:
        found.add(edge := pending.pop())
        pending += users.pop(edge, ())
    return found


def _same(one: Sequence[GraphLayer], other: Sequence[GraphLayer]) -> bool:
    """An exporter repeats a layer in each branch of an If, and at each step that it unrolls."""
    if len(one) != len(other) or any(isinstance(x.described, ValueError) for x in (*one, *other)):
        return False
    return all(
        a.net[0] == b.net[0] and all(np.array_equal(w, b.net[1][n]) for n, w in a.net[1].items())
        for a, b in zip(one, other, strict=True)
    )
