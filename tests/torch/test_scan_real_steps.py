"""Steps from many fields compile, and agree with the Python loop in float64."""

import pytest
import torch

from real_steps import STEPS
from scan_oracle import check


@pytest.mark.parametrize("name", STEPS)
def test_the_graph_agrees_with_the_loop(name, float64, scan_on_numpy):
    torch.manual_seed(0)
    check(*STEPS[name]())


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_the_machine_code_agrees_with_the_loop(name, float64):
    torch.manual_seed(0)
    check(*STEPS[name]())


def test_the_fused_lstm_layer_of_float32(scan_on_numpy):
    torch.manual_seed(0)
    check(*STEPS["one_step_of_a_deep_lstm"](), tolerance=1e-5)
