"""`accelerate` and `enable` against stock, under PyTorch's transforms and exporters."""

import pytest
import torch
from torch.autograd import forward_ad

import differential
from differential import CELL_FORMS, CHANGES, LAYER_FORMS, USES, Case, Sorted, Unsorted, drawn
from recurra.torch import accelerate

FORMS = (*LAYER_FORMS, *CELL_FORMS)


def assert_agree(cases, least):
    """`least` of them must run on stock, or the test would prove nothing."""
    compared = 0
    for case in cases:
        try:
            compared += differential.check(case)
        except Exception as error:
            error.add_note(f"in the case {case}")
            raise
    assert compared >= least


@pytest.mark.parametrize("use", USES)
def test_each_use_of_each_form(use):
    assert_agree((drawn(f"{use} {k}", (), use, form) for k, form in enumerate(FORMS)), 1)


@pytest.mark.parametrize("change", CHANGES)
def test_each_change(change):
    forms = LAYER_FORMS[0], Unsorted, CELL_FORMS[0]
    assert_agree((drawn(change, (change,), "train", form) for form in forms), 1)


@pytest.mark.parametrize(
    "case",
    [
        Case("LSTM", Sorted, ("trace",), "no_grad"),
        Case("GRU", Sorted, ("compile",), "train"),
        Case("LSTM", Sorted, (), "onnx"),
        Case("LSTM", LAYER_FORMS[0], ("script",), "onnx"),
        Case("GRU", LAYER_FORMS[2], ("script",), "onnx"),
        Case("LSTM", LAYER_FORMS[2], ("script",), "onnx"),
    ],
    ids=str,
)
def test_capture_leaves_the_batch_free(case):
    assert_agree([case], 1)


@pytest.mark.parametrize("use", ["grad", "jvp", "vmap"])
def test_an_exported_graph_under_torch_func(use):
    kinds = "relu", "deep"
    assert_agree((Case(kind, LAYER_FORMS[2], ("export",), use) for kind in kinds), use != "vmap")


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_layer_with_hooks_can_be_traced(kind):
    assert_agree([Case(kind, LAYER_FORMS[0], ("prune", "trace"), "no_grad")], 1)
    layer, x = accelerate(getattr(torch.nn, kind)(2, 3)), torch.ones(4, 2, 2)
    layer.register_forward_hook(lambda module, arguments, results: results[0] * 2)
    torch.testing.assert_close(torch.jit.trace(layer, x)(-x), layer(-x))


def test_an_exported_graph_never_drops_a_tangent():
    layer, x = accelerate(torch.nn.GRU(2, 3)), torch.ones(4, 2, 2)
    graph = torch.export.export(layer, (x,)).module()
    with torch.no_grad(), forward_ad.dual_level():
        torch.testing.assert_close(graph(x), layer(x))
        with pytest.raises(NotImplementedError, match="dual tensors"):
            graph(forward_ad.make_dual(x, x))


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_each_change_of_each_form(change):
    uses = "train", "no_grad"
    assert_agree((drawn(f"{change} {f}", (change,), use, f) for f in FORMS for use in uses), 4)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in range(20, 200, 20))]
)
def test_pairs_of_changes(first):
    assert_agree(map(drawn, range(first, first + 20)), 4)
