"""Loop fission: splits a fused loop between dependent transcendentals, to overlap their latencies.

A core overlaps only the few dozen instructions that it sees at once. A loop whose chain is
`tanh(sigmoid(x) * y)` fills that window with waiting ones; two loops of one function each do not.
"""

from recurra.graph.nodes import OpNode, ordered
from recurra.graph.operations import Cost, Op
from recurra.graph.stage import FusedLoop, Stage

_LONG_CHAIN = 8  # longer ones are halved first, so that cutting takes time near linear


def cut(stage: Stage) -> list[Stage]:
    """The stage itself, or loops that do its work one after another."""
    if not isinstance(stage, FusedLoop) or any(node.op is Op.SUM for node in stage.nodes):
        return [stage]
    if stage.width == 1:  # its rows overlap already
        return [stage]
    slow = {n for n in stage.nodes if n.op.cost is Cost.SLOW}
    depth = dict.fromkeys(stage.reads, 0)  # the slow functions in a value's longest chain
    for node in stage.nodes:
        depth[node] = max((depth.get(a, 0) for a in node.args), default=0) + (node in slow)
    deepest = max(depth.values(), default=0)
    edge = 1 if deepest <= _LONG_CHAIN else deepest // 2
    waiting = [node for node in stage.nodes if node in slow and depth[node] > edge]
    roots = [a for node in waiting for a in node.args if 0 < depth[a] <= edge]
    if not roots:
        return [stage]
    early = {node for node in ordered(roots, set(stage.reads)) if node.op.cost is not Cost.FREE}
    first = _part(stage, early, [node for node in stage.results if node in early])
    results = [node for node in stage.results if node not in early]
    rest = {node for node in stage.nodes if node not in early and node.op.cost is not Cost.FREE}
    return [*cut(first), *cut(_part(stage, rest, results))]


def _part(stage: FusedLoop, own: set[OpNode], results: list[OpNode]) -> FusedLoop:
    used = {*own, *results, *(a for node in own for a in node.args)}
    nodes = [n for n in stage.nodes if n in own or (n in used and n.op.cost is Cost.FREE)]
    used |= {a for node in nodes for a in node.args}
    used.difference_update(nodes)
    reads = [n for n in (*stage.reads, *stage.nodes) if n in used]
    return FusedLoop(stage.width, reads, nodes, results)
