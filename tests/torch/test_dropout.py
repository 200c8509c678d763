"""The dropouts and zoneout as options of a layer."""

import logging

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import recurra.torch
from torch_models import WIDTH, assert_close, flat, random, twins, with_gradients

OPTIONS = ["dropout", "input_dropout", "recurrent_dropout", "zoneout"]


def noisy(**rates):
    rates = rates or dict.fromkeys(OPTIONS, 0.3)
    return recurra.torch.GRU(WIDTH, WIDTH, 2, dtype=torch.float64, **rates)


def seeded(seed, function, *arguments, **options):
    torch.manual_seed(seed)
    return function(*arguments, **options)


def copier(num_layers=1, **rates):
    """A layer whose output is its input plus its state, each after its mask."""
    layer = recurra.torch.RNN(WIDTH, WIDTH, num_layers, "relu", False, **rates).double()
    for weight in layer.parameters():
        nn.init.eye_(weight)
    return layer


@pytest.mark.parametrize("option", OPTIONS)
def test_the_seed_is_pytorchs(option):
    layer, x = noisy(**{option: 0.3}), random(5, 3, WIDTH)
    first, second = seeded(1, layer, x)[0], layer(x)[0]
    assert not first.equal(second)
    assert seeded(1, layer, x)[0].equal(first) and layer(x)[0].equal(second)
    with torch.no_grad():
        assert_close(seeded(1, layer, x)[0], first)


@pytest.mark.filterwarnings("ignore:.*plain PyTorch operations")
def test_first_and_second_derivatives_see_the_masks_of_the_forward():
    layer, x = noisy(), random(4, 3, WIDTH)
    layer(x)

    def function(x, *weights):
        return seeded(1, layer, x, lengths=[4, 2, 3])

    assert torch.autograd.gradcheck(function, (x, *layer.parameters()), fast_mode=True)
    assert torch.autograd.gradgradcheck(function, (x, *layer.parameters()), fast_mode=True)


def test_no_draw_is_made_without_a_mask():
    before, x = torch.get_rng_state(), torch.ones(5, 3, WIDTH, dtype=torch.float64)
    for layer in noisy().eval(), twins("GRU")[1]:
        torch.set_rng_state(before)
        layer(x)
        assert torch.get_rng_state().equal(before)


def test_dropout_between_layers_is_drawn_at_every_step():
    layer = copier(2, dropout=0.25)
    layer.weight_hh_l0.data.zero_(), layer.weight_hh_l1.data.zero_()
    y = layer(torch.ones(50, 40, WIDTH, dtype=torch.float64))[0]
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert y.eq(0).double().mean().item() == pytest.approx(0.25, abs=0.02)
    assert y.std(0).min() > 0


@pytest.mark.parametrize("option", ["input_dropout", "recurrent_dropout"])
def test_a_variational_mask_lasts_the_sequence(option):
    y = copier(**{option: 0.5})(torch.ones(3, 1000, WIDTH, dtype=torch.float64))[0]
    dropped, kept = ([0, 0, 0], [2, 4, 6]) if option == "input_dropout" else ([1, 1, 1], [1, 3, 7])
    courses, counts = y.detach().flatten(1).T.unique(dim=0, return_counts=True)
    assert courses.tolist() == [dropped, kept]
    assert counts[0].item() == pytest.approx(3000, abs=150)


def test_zoneout_keeps_units_in_training_and_mixes_outside_it():
    layer, x = copier(zoneout=0.25), torch.ones(40, 50, WIDTH, dtype=torch.float64)
    rises = layer(x)[0].diff(dim=0)
    assert rises.unique().tolist() == [0, 1]
    assert rises.mean().item() == pytest.approx(0.75, abs=0.02)
    assert_close(layer.eval()(x)[0], 0.75 * x.cumsum(0))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_masks_again(reentrant):
    layer, x = noisy(), random(5, 3, WIDTH)
    expected = with_gradients(seeded(1, layer, x), x, layer)
    results = seeded(1, checkpoint, layer, x, use_reentrant=reentrant)
    sum((3 * result + 1).sin().sum() for result in results).backward()
    assert_close([*flat(results), x.grad, *(w.grad for w in layer.parameters())], expected)


def test_vmap_obeys_its_randomness():
    layer, xs = noisy(), random(5, 3, WIDTH).expand(2, 5, 3, WIDTH)
    assert torch.equal(*torch.vmap(layer, randomness="same")(xs)[0])
    assert not torch.equal(*torch.vmap(layer, randomness="different")(xs)[0])
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(layer)(xs)


def test_a_bad_rate_is_refused_at_once():
    with pytest.raises(ValueError, match="recurrent_dropout must be a number from 0 to 1"):
        noisy(recurrent_dropout=1.5)
    with pytest.raises(ValueError, match="zoneout has 2 rates"):
        noisy(zoneout=[0.1, 0.2])


@pytest.mark.parametrize("option", ["dropout", "input_dropout", "recurrent_dropout", "zoneout"])
def test_a_new_rate_takes_effect_with_no_compile(option, caplog):
    layer = recurra.torch.GRU(WIDTH, WIDTH, 2, **{option: 0.5}).double()
    x = random(5, 3, WIDTH)

    def results(backend):
        recurra.torch.accelerate(layer, backend=backend)
        torch.manual_seed(0)
        return with_gradients(layer.train()(x), x, layer), layer.eval()(x)

    before = results("cpu")
    setattr(layer, option, 0.2)
    with caplog.at_level(logging.INFO, "recurra"):
        after = results("cpu")
    assert not [message for message in caplog.messages if "kernel of" in message]
    assert not after[0][0].equal(before[0][0])
    assert_close(after, results("torch_ops"))
