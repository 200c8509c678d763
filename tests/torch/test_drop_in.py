"""What users do to a stock layer, its weights and its tensors works on an accelerated one."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.flop_counter import FlopCounterMode

import recurra.torch
from recurra import CannotRun, cells
from recurra.torch import Recurrent, accelerate
from torch_models import (
    WIDTH,
    assert_close,
    assert_same_training,
    flat,
    random,
    random_state,
    twins,
    with_gradients,
)


class Halved(nn.GRU):
    def _update_flat_weights(self):
        self._flat_weights = [getattr(self, name) / 2 for name in self._flat_weights_names]


class Rounded(nn.GRU):
    def __getattr__(self, name):
        value = super().__getattr__(name)
        return (value * 4).round() / 4 if name.startswith("weight_") else value


WEIGHT = torch.linspace(-1, 1, 3 * WIDTH * WIDTH).view(-1, WIDTH)
EDITS = {
    "written": lambda layer: layer._flat_weights.__setitem__(1, WEIGHT),
    "list": lambda layer: setattr(layer, "_flat_weights", [w / 2 for w in layer._flat_weights]),
    "shadowed": lambda layer: vars(layer).update(weight_hh_l0=WEIGHT),
    "swapped": lambda layer: layer._parameters.update(weight_hh_l0=WEIGHT),
    "hook": lambda layer: setattr(layer, "__class__", Halved),
    "getattr": lambda layer: setattr(layer, "__class__", Rounded),
}


@pytest.mark.parametrize("mode", ["grad", "no_grad", "compiled"])
@pytest.mark.parametrize("edit", EDITS)
def test_the_weights_are_those_that_stock_would_use(edit, mode):
    layer, x = nn.GRU(WIDTH, WIDTH), torch.randn(5, 3, WIDTH)
    before, other = layer(x)[0], copy.deepcopy(layer)
    EDITS[edit](layer)
    EDITS[edit](other)
    ours = accelerate(other)
    if mode == "compiled":
        torch.compiler.reset()
        ours = torch.compile(ours, backend="eager")
    with torch.set_grad_enabled(mode != "no_grad"):
        assert not torch.allclose(layer(x)[0], before)
        assert_close(ours(x), layer(x))


def test_replaced_weights_are_flattened_again_for_cudnn():
    _, ours = twins()
    ours.load_state_dict(copy.deepcopy(ours.state_dict()), assign=True)
    with mock.patch.object(nn.RNNBase, "flatten_parameters") as flatten:
        for _ in range(2):
            ours(random(5, 3, WIDTH))
    assert flatten.call_count == 1


@pytest.mark.parametrize("steps", [5, 60_000])
@pytest.mark.parametrize("grad", [False, True])
def test_results_can_be_detached_and_resized(grad, steps):
    (_, ours), x = twins(), random(steps, 3, WIDTH)
    with torch.set_grad_enabled(grad):
        results = flat(ours(x))
    if grad:
        results += torch.autograd.grad(results[0].sum(), [x, *ours.parameters()])
    for result in (*results, x):
        before = result.detach_().flatten().clone()
        assert result.resize_(len(before) + 100)[: len(before)].equal(before)


def test_a_cells_results_can_be_resized():
    with torch.no_grad():
        h, c = recurra.torch.LSTMCell(WIDTH, WIDTH)(torch.ones(3, WIDTH))
    assert h.resize_(9, WIDTH).shape == c.resize_(9, WIDTH).shape


def test_an_unpacked_output_can_be_detached():
    output = twins()[1](pack_padded_sequence(random(5, 3, WIDTH), [5, 3, 2]))[0]
    assert not pad_packed_sequence(output)[0].detach_().requires_grad


def test_an_lstms_states_as_one_tensor():
    (stock, ours), hx = twins(), random(2, 1, 3, WIDTH)
    x = pack_padded_sequence(random(5, 3, WIDTH), [3, 5, 2], enforce_sorted=False)
    assert_same_training(ours, stock, x, hx)


def test_an_order_that_does_not_fit_the_batch_is_refused():
    (_, ours), x = twins("GRU"), pack_padded_sequence(random(5, 3, WIDTH), [5, 3, 2])
    with pytest.raises(ValueError, match=r"sorted_indices has shape \(2,\); expected \(3,\)"):
        ours(x._replace(sorted_indices=torch.arange(2)), random_state(ours, 3))


def test_input_made_in_inference_mode():
    stock, ours = twins(batch_first=True)
    with torch.inference_mode():
        x = torch.randn(3, 5, WIDTH, dtype=torch.float64)
    assert_same_training(ours, stock, x)


@pytest.mark.parametrize("why", ["autocast", "frozen"])
def test_the_input_can_be_changed_where_stock_does_not_save_it(why):
    gradients, source = [], torch.randn(5, 3, WIDTH, requires_grad=True)
    for layer in twins("GRU", dtype=torch.float32):
        x = source.sin()
        with torch.autocast("cpu", enabled=why == "autocast"):
            x += layer.requires_grad_(why != "frozen")(x)[0]
        gradients += torch.autograd.grad(x.sum(), source)
    torch.testing.assert_close(*gradients, atol=0.03 if why == "autocast" else 1e-5, rtol=0)


@pytest.mark.parametrize("grad", [False, True])
def test_the_profiler_names_our_calls(grad):
    (_, ours), x = twins("GRU"), random(5, 3, WIDTH)
    with torch.set_grad_enabled(grad), torch.profiler.profile() as profile:
        y = ours(x)[0]
        if grad:
            y.sum().backward()
    names = {event.key for event in profile.key_averages() if event.key.startswith("recurra::")}
    assert names == ({"recurra::gru", "recurra::gru_backward"} if grad else {"recurra::gru"})


def test_flops_are_counted_as_for_a_stock_layer():
    counts = []
    (stock, ours), x = twins("GRU", 2, bidirectional=True), random(5, 3, WIDTH)
    hx = random_state(stock, 3)
    for layer in stock, ours:
        with FlopCounterMode(display=False) as counter:
            y = layer(x, hx)[0]
            forward = counter.get_total_flops()
            y.sum().backward()
        counts.append((forward, counter.get_total_flops()))
    assert counts[0] == counts[1] and counts[0][0] > 0


class TestRecompute:
    @pytest.mark.parametrize("form", ["padded", "packed", "compiled", "grad"])
    def test_results_and_gradients_are_unchanged(self, form):
        (stock, ours), x = twins("LSTM", 2, bidirectional=True), random(7, 3, WIDTH)
        ours.recompute = 3
        if form == "packed":
            x = pack_padded_sequence(x, [4, 7, 1], enforce_sorted=False)
        if form == "compiled":
            torch.compiler.reset()
            ours = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
        if form == "grad":
            slopes = [torch.func.grad(lambda x, m=m: m(x)[0].sin().sum())(x) for m in (ours, stock)]
            assert_close(*slopes)
        else:
            assert_same_training(ours, stock, x, random_state(stock, 3), retain_graph=False)

    def test_with_masks_lengths_resets_and_histories(self):
        layer = Recurrent(cells.GRU(), WIDTH, WIDTH, zoneout=0.3, recompute=2).double()
        x, results = random(7, 3, WIDTH), []
        options = {"lengths": [7, 0, 4], "reset": torch.rand(7, 3) < 0.2, "all_states": True}
        for layer.recompute in 2, None:
            torch.manual_seed(0)
            results.append(with_gradients(layer(x, **options), x, layer))
        assert_close(*results)

    def test_less_is_kept(self):
        x = random(200, 3, WIDTH)
        layers = [recurra.torch.LSTM(WIDTH, WIDTH, recompute=k).double() for k in (None, 20)]
        whole, less = (layer(x)[0].grad_fn.saved_tensors[0].numel() for layer in layers)
        assert less < whole / 4
        assert repr(layers[1]) == "LSTM(6, 6, recompute=20)"

    def test_refusals(self):
        with pytest.raises(ValueError, match="recompute must be between 1"):
            recurra.torch.GRU(WIDTH, WIDTH, recompute=0)
        layer = recurra.torch.GRU(WIDTH, WIDTH, recompute=4, device="meta")
        with pytest.raises(CannotRun, match="recompute= is only for the CPU"):
            layer(torch.ones(5, 3, WIDTH, device="meta"))
