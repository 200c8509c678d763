"""The table of operations, and the verifier that holds every graph to it."""

from dataclasses import replace

import pytest

import recurra
from recurra import Spec, TraceError, cells
from recurra.graph.nodes import Columns, OpNode, Product, WeightBlock
from recurra.graph.operations import Op
from recurra.graph.step import Output
from recurra.stack import schedule

H = OpNode(Op.STATE, 4, attr=Columns("h"))


def product(*corner, width=4, bias=None, transposed=False):
    return OpNode(
        Op.PRODUCT, width, (H,), Product((WeightBlock("weight_hh", *corner),), bias, transposed)
    )


def with_output(node):
    step = schedule.inference(Spec(cells.GRU(), 3, 4)).passes[0].step
    return replace(step, outputs=(Output(Columns("y"), node),))


@pytest.mark.parametrize(
    "node",
    [
        OpNode(Op.ADD, 4, (H,)),
        OpNode(Op.TANH, 5, (H,)),
        OpNode(Op.SUM, 4, (H,)),
        OpNode(Op.BROADCAST, 8, (H,)),
        OpNode(Op.SLICE, 2, (H,), 0),
        OpNode(Op.CONCAT, 8, (H, H)),
        OpNode(Op.STATE, 4, attr=Columns("c")),
        OpNode(Op.SAVED, 4, attr=0),
        OpNode(Op.VECTOR, 4, attr=Columns("bias_hh", 9)),
        OpNode(Op.VECTOR, 4, attr=Columns("weight_hh")),
        product(9),
        product(0, 1),
        product(-1),
        product(width=12, transposed=True),
        product(bias=Columns("bias_hh", 9)),
    ],
    ids=repr,
)
def test_a_step_that_breaks_a_rule_is_refused(node):
    with_output(product(8, bias=Columns("bias_hh", 8))).verify()
    with pytest.raises(ValueError, match="no valid operation"):
        with_output(node).verify()


def test_a_value_kept_from_another_trace_is_refused():
    kept = []

    @recurra.cell
    def hoarding(p, x, h):
        kept.append(p.vector(f"v{len(kept)}"))
        return h + kept[0]

    with pytest.raises(TraceError, match="kept from an earlier call"):
        Spec(hoarding, 3, 4, num_layers=2)


def test_the_names_in_saved_files_never_change():
    released = """constant input state vector product sum broadcast slice concat add sub mul div neg
        abs min max less less_equal equal where sqrt exp expm1 log log1p tanh sigmoid"""
    assert {op.value for op in Op} >= set(released.split())
