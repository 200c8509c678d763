"""Steps from many fields compile, and agree with the Python loop in float64."""

from unittest import mock

import pytest

from real_steps import STEPS, B
from recurra.torch.scanning import binding
from scan_oracle import check


def check_step(name):
    with mock.patch.object(binding, "run_recurrence", wraps=binding.run_recurrence) as run:
        check(*STEPS[name]())
    assert {call.args[2].rows for call in run.call_args_list} == {B}  # so no other batch compiles


@pytest.mark.parametrize("name", list(STEPS)[::3])
def test_the_graph_agrees_with_the_loop(name, float64, scan_on_numpy):
    check_step(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_the_machine_code_agrees_with_the_loop(name, float64):
    check_step(name)


def test_the_fused_lstm_layer_of_float32(scan_on_numpy):
    check(*STEPS["one_step_of_a_deep_lstm"](), tolerance=1e-5)
