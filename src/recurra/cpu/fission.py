"""Cuts a map where one slow function waits for another.

A core overlaps only the few dozen instructions that it sees at once. A loop whose chain is
`tanh(sigmoid(x) * y)` fills that window with waiting ones; two loops of one function each do not.
"""

from recurra.graph.nodes import CHEAP, Node, dependents, ordered
from recurra.graph.stage import Map, Stage

_REPEATED = ("constant", "broadcast")  # as cheap as a load


def cut(stage: Stage) -> list[Stage]:
    """The stage itself, or maps that do its work one after another."""
    if not isinstance(stage, Map) or any(node.op == "sum" for node in stage.nodes):
        return [stage]
    slow = {n for n in stage.nodes if n.op not in CHEAP and n.op not in (*_REPEATED, "copy")}
    late = dependents(stage.nodes, slow.__contains__)
    waiting = [node for node in slow if not late.isdisjoint(node.args)]
    blocked = dependents(stage.nodes, waiting.__contains__)
    roots = [a for n in stage.nodes if n in waiting for a in n.args if a in late - blocked]
    if not roots:
        return [stage]
    early = {node for node in ordered(roots, stage.reads) if node.op not in _REPEATED}
    first = _part(stage, early, [node for node in stage.results if node in early])
    results = [node for node in stage.results if node not in early]
    rest = {node for node in stage.nodes if node not in early and node.op not in _REPEATED}
    return [first, *cut(_part(stage, rest, results))]


def _part(stage: Map, own: set[Node], results: list[Node]) -> Map:
    used = {*own, *results, *(a for node in own for a in node.args)}
    nodes = [n for n in stage.nodes if n in own or (n in used and n.op in _REPEATED)]
    used |= {a for node in nodes for a in node.args}
    reads = [n for n in (*stage.reads, *stage.nodes) if n in used and n not in nodes]
    return Map(stage.width, reads, nodes, results)
