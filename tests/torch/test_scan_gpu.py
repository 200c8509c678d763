"""A `scan` whose values are vectors runs on the CUDA kernels, here in the emulator."""

import pytest
import torch
from torch import nn

from emulated_gpu import emulated_gpu
from real_steps import STEPS
from recurra import CannotRun
from recurra.backends.dispatch import gpu, record
from recurra.torch import explain, scan
from scan_oracle import assert_same, check, normal

TOLERANCE = 2e-5


@pytest.fixture(autouse=True)
def emulator(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr("recurra.torch.scanning.binding.run_recurrence", None)  # the CPU's
    with emulated_gpu():
        yield


@pytest.mark.slow
def test_a_small_step():
    weight = normal(4, 4)
    step = lambda h, x: (torch.tanh(h @ weight + 0.5 * x), h)  # noqa: E731
    with torch.no_grad():
        check(step, normal(3, 4), normal(5, 3, 4), [], TOLERANCE, "cuda")


@pytest.mark.slow
def test_a_cell_with_a_norm_and_a_head():
    step, init, xs, parameters = STEPS["gru_cell_with_a_norm_and_a_head"]()
    check(step, init, xs, parameters, TOLERANCE, "cuda")
    assert [ran.backend for ran in explain(scan, step, init, xs, backend="cuda")] == ["cuda"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "stacked_cells_with_dropout",
        "one_step_of_a_deep_lstm",
        "gr4j_with_a_unit_hydrograph",
        "holt_winters",
        "neural_ode_by_runge_kutta",
        "advantages_and_traces",
    ],
)
def test_real_steps(name):
    check(*STEPS[name](), TOLERANCE, "cuda")


@pytest.mark.slow
def test_lengths_resets_and_the_reverse_direction():
    weight, context, h, xs = normal(4, 4), normal(3, 4), normal(3, 4), normal(5, 3, 4)
    options = {"lengths": [2, 5, 0], "reset": torch.rand(5, 3) < 0.4, "reverse": True}

    def run(backend):
        def step(h, x):
            h = torch.tanh(h @ weight.softmax(0) + x * context)
            return h, (h, h.sum(1))

        return scan(step, h, xs, backend=backend, **options)

    assert_same(lambda: run("cuda"), lambda: run("loop"), [weight, context, h, xs], TOLERANCE)


@pytest.mark.slow
def test_no_x_and_no_y():
    check(lambda h, _: (0.9 * h.cos(), None), normal(3, 4), None, [], TOLERANCE, "cuda", steps=3)


@pytest.mark.slow
def test_the_fused_operators_that_cells_call_on_a_gpu():
    """They have no CPU kernels, so the stock cells stand in, with identities for their weights."""

    def stock(cell, x, r, state, x_bias, r_bias):
        size, h = state.shape[1], state
        # The recurrent product is given, so it enters as that bias, row by row.
        rows = zip(x, r, h, strict=True)
        eye, zero = torch.eye(x.shape[1]), torch.zeros(x.shape[1], size)
        if cell is torch.gru_cell:
            new = [cell(a[None], s[None], eye, zero, x_bias, b + r_bias) for a, b, s in rows]
            return torch.cat(new), x.clone()
        new = [cell(a[None], (s[None],) * 2, eye, zero, x_bias, b + r_bias) for a, b, s in rows]
        return *map(torch.cat, zip(*new, strict=True)), x.clone()

    def step(carry, x):
        (h, c), aten = carry, torch.ops.aten
        g = aten._thnn_fused_gru_cell(x[:, :6], mix(h)[:, :6], h, *biases[:, :6])[0]
        return aten._thnn_fused_lstm_cell(x, mix(g), c, *biases)[:2], g

    mix, biases = nn.Linear(2, 8), torch.randn(2, 8)
    with torch.library._scoped_library("aten", "IMPL") as library, torch.no_grad():
        library.impl("_thnn_fused_gru_cell", lambda *a: stock(torch.gru_cell, *a), "CPU")
        library.impl("_thnn_fused_lstm_cell", lambda *a: stock(torch.lstm_cell, *a), "CPU")
        init, xs = (torch.randn(3, 2), torch.randn(3, 2)), torch.randn(4, 3, 8)
        check(step, init, xs, [], TOLERANCE, "cuda")


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("liquid_time_constants", "has matrices"),
        ("backtracking", "has integers or checks"),
        ("adaptive_spiking_neurons", "which the CUDA kernels do not take"),
    ],
)
def test_other_steps_are_declined(name, reason):
    step, init, xs, _ = STEPS[name]()
    with pytest.raises(CannotRun, match=reason):
        scan(step, init, xs, backend="cuda")


@pytest.mark.slow
def test_auto_waits_for_the_gpu_check_as_any_cell_does(monkeypatch, tmp_path):
    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path))
    step, init, xs, parameters = STEPS["gru_cell_with_a_norm_and_a_head"]()
    with pytest.warns(RuntimeWarning, match="not given to the CUDA kernels .*gpu-check"):
        check(step, init, xs, parameters, backend="auto")
    race = record.Race(record.OTHER_CELLS, "float32", True, False, 1, 5, 6, 3, 20.0)
    record.write(gpu.record_path(0), "emulated", {"float32": [race]})
    assert [ran.backend for ran in explain(scan, step, init, xs)] == ["cuda"]
