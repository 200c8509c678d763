"""Decides which values the forward step saves and which the backward step computes again."""

import functools
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from recurra.graph.derive import derive
from recurra.graph.nodes import OpNode, substitute
from recurra.graph.operations import Cost, Op
from recurra.graph.step import Gradient, Save, Step


class Taped(NamedTuple):
    """Steps that share one tape, in the order in which they run."""

    forward: Step
    backward: Step
    weights: Step | None  # if the weights' gradients are deferred to a step of their own


@functools.lru_cache(maxsize=256)
def taped(forward: Step, defer_weights: bool = False) -> Taped:
    backward = derive(forward)
    own = set(forward.nodes)
    needed = {a for node in backward.nodes if node not in own for a in node.args}
    needed |= {factor for gradient in backward.gradients for factor in gradient.factors}
    slots = _to_save(forward.nodes, needed)
    forward_slots = len(slots)
    if defer_weights:
        factors = (factor for gradient in backward.gradients for factor in gradient.factors)
        slots += [factor for factor in dict.fromkeys(factors) if factor not in own]
    tape = tuple(node.width for node in slots)
    saves = [Save(slot, node) for slot, node in enumerate(slots)]

    forward = replace(forward, saves=tuple(saves[:forward_slots]), tape=tape)
    weights = None
    if defer_weights:
        weights = _reading(replace(backward, carries=(), outputs=(), tape=tape), saves)
        backward = replace(backward, gradients=(), saves=tuple(saves[forward_slots:]))
    return Taped(forward, _reading(replace(backward, tape=tape), forward.saves), weights)


def _to_save(nodes: list[OpNode], needed: set[OpNode]) -> list[OpNode]:
    """A needed value is saved, unless cheap operations give it from values that already are."""
    needed = needed | {node.args[0] for node in needed if node.op is Op.BROADCAST}
    saved: list[OpNode] = []
    at_hand: set[OpNode] = set()
    for node in nodes:
        if node.op.cost <= Cost.CHEAP and at_hand.issuperset(node.args):
            at_hand.add(node)
        elif node in needed:
            saved.append(node)
            at_hand.add(node)
    return saved


def _reading(step: Step, saves: Iterable[Save]) -> Step:
    """`step` with the saved values read from the tape."""
    new = substitute(step.nodes, {v: OpNode(Op.SAVED, v.width, attr=slot) for slot, v in saves})
    step = replace(
        step,
        carries=tuple(carry._replace(new=new[carry.new]) for carry in step.carries),
        outputs=tuple(output._replace(value=new[output.value]) for output in step.outputs),
        saves=tuple(save._replace(value=new[save.value]) for save in step.saves),
        gradients=tuple(Gradient(g.target, *(new[f] for f in g.factors)) for g in step.gradients),
    )
    step.verify()
    return step
