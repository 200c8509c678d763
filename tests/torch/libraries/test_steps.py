"""What the rows for Keras and sb3-contrib compute, against plain loops. Needs neither library."""

import pytest
import torch
from torch import nn

from recurra.torch import Recurrent
from recurra.torch.libraries.keras import KerasCell
from recurra.torch.libraries.sb3 import process_sequence
from torch_models import WIDTH, assert_close, random, twins


@pytest.mark.parametrize("starts", [[], [0, 10], [0, 2, 3, 14]], ids=str)
def test_episodes_start_from_zero(starts):
    stock, ours = twins()
    features, states = random(15, WIDTH), (random(1, 3, WIDTH), random(1, 3, WIDTH))
    flags = torch.tensor([float(k in starts) for k in range(15)])
    y, final = process_sequence(features, states, flags, ours)
    for k in range(15):
        if k % 5 == 0:
            state = tuple(each[:, k // 5] for each in states)
        expected, state = stock(features[k, None], None if k in starts else state)
        assert_close(y[k], expected[0])
    assert_close([each[:, 2] for each in final], list(state))


def test_each_gate_has_its_own_dropout_mask():
    cell = KerasCell("GRUCell", "selu", "hard_sigmoid", False, (("hh", 3 * WIDTH),))
    layer = Recurrent(cell, WIDTH, WIDTH, bias=False, dtype=torch.float64)
    x, h, masks = random(4, 2, WIDTH), random(2, WIDTH), 2.0 * (random(2, 3 * WIDTH) > 0).double()
    y, _ = layer(x, h[None], inputs={"hh": masks.expand(4, -1, -1)})
    (wr, wz, wn), (mr, mz, mn) = layer.weight_hh_l0.T.chunk(3, 1), masks.chunk(3, 1)
    for step, got in zip(x, y, strict=True):
        xr, xz, xn = (step @ layer.weight_ih_l0.T).chunk(3, 1)
        r, z = (((total / 6) + 0.5).clamp(0, 1) for total in (xr + h * mr @ wr, xz + h * mz @ wz))
        h = z * h + (1 - z) * nn.functional.selu(xn + (r * h * mn) @ wn)
        assert_close(got, h)
