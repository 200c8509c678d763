"""What a schedule and a call can ask for beyond one plain layer."""

import dataclasses

import numpy as np
import pytest

import recurra
from emulated import TOLERANCE, Run, assert_matches_reference, by_oracle, by_reference
from gradients import assert_all_close, random_problem
from nets import SHIPPED
from recurra.backends.cuda.plan import METHODS
from recurra.stack import schedule

WIDTH, LENGTHS_OF_ROWS = 10, [3, 5, 0, 1, 4]
BOTH = {"direction": "bidirectional"}
DROPOUTS = {"dropout": 0.3, "input_dropout": 0.2, "recurrent_dropout": 0.25, "zoneout": 0.2}
OPTIONS = {
    "stacked": ("cluster", {"num_layers": 3}),
    "reverse": ("grid", {"direction": "reverse"}),
    "summed": ("block", {"num_layers": 2, "merge": "sum", **BOTH}),
    "summed stepwise": ("stepwise", {"num_layers": 2, "merge": "sum", **BOTH}),
    "two stacks": ("cluster", {"num_layers": 2, "merge_at": "end", **BOTH}),
    "packed": ("cluster", {"layout": "packed", "num_layers": 2, **BOTH}),
    "packed stepwise": ("stepwise", {"layout": "packed", **BOTH}),
    "last steps": ("block", {"output_len": 2, "fill": -3.5, **BOTH}),
    "last steps packed": ("stepwise", {"output_len": 2, "layout": "packed"}),
    "fill": ("grid", {"fill": 2.5}),
    "skipped input": ("block", {"input_mode": "skip", "num_layers": 2}),
    "another cell in reverse": ("block", {"reverse_cell": SHIPPED["rnn-relu"], **BOTH}),
    "dropouts": ("grid", {"num_layers": 2, **DROPOUTS, **BOTH}),
    "dropouts stepwise": ("stepwise", DROPOUTS),
}


def problem_of(cell="rnn", steps=5, lengths=LENGTHS_OF_ROWS, batch=5, **options):
    spec = recurra.Spec(SHIPPED.get(cell, cell), WIDTH, WIDTH, dtype="float64", **options)
    problem = random_problem(spec, steps, batch, lengths=lengths, resets=True)
    y = problem.forward("reference")[0]
    return dataclasses.replace(problem, dy=np.random.default_rng(3).standard_normal(y.shape))


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_of_the_spec(name):
    method, options = OPTIONS[name]
    assert_matches_reference(Run(problem_of(**options), method))


@pytest.mark.parametrize(("cell", "method"), [("rnn", "cluster"), ("indrnn", "block")])
def test_inference_in_which_layers_overwrite_their_input(cell, method):
    problem = problem_of(cell, num_layers=3)
    assert_all_close(Run(problem, method).forward(), by_oracle(problem), TOLERANCE["float32"])


def test_a_layer_that_moves_columns_of_the_buffer_that_it_overwrites():
    @recurra.cell(states=("h",))
    def swapping(p, x, h):
        return h * 0.5 + recurra.math.concat(*x.split(2)[::-1])

    problem = problem_of(swapping, num_layers=3)
    assert_all_close(Run(problem, "block").forward(), by_reference(problem)[0], 1e-6)


def test_a_further_input_gathers_gradients_from_every_pass():
    assert_matches_reference(Run(problem_of(recurra.cells.AUGRU(), num_layers=2, **BOTH), "grid"))


def test_frozen_arrays_cost_no_product():
    whole, part = (Run(problem_of(), "cluster") for _ in range(2))
    assert_matches_reference(whole)
    assert_matches_reference(part, frozen=frozenset({"x", "weight_ih_l0"}))
    assert len(part.device.library.products) == len(whole.device.library.products) - 2


def test_deferred_gradients_of_the_weights():
    assert_matches_reference(Run(problem_of(), "cluster"), defer_weights=True)


def test_the_history_of_a_state_is_the_output_of_an_rnn():
    problem = problem_of(**BOTH)
    run = Run(problem, "block")
    history = run.fresh(problem.dy)
    run.forward(schedule.inference(run.spec, False, True), **{"history:h": history})
    assert_all_close({"y": history}, {"y": by_oracle(problem)["y"]}, TOLERANCE["float32"])


def test_one_method_reads_the_tape_of_another():
    class Mixed(Run):
        def execute(self, *arguments):
            super().execute(*arguments)
            self.algorithm = "stepwise"

    assert_matches_reference(Mixed(problem_of(), "cluster"))


def test_the_dynamic_algorithm_is_compiled_for_one_batch():
    run = Run(problem_of(), "persistent_dynamic")
    assert_matches_reference(run)
    assert any("BATCH = 5;" in kernel.source for kernel, _ in run.emulator.launches)


@pytest.mark.parametrize("method", METHODS)
class TestHardCases:
    def test_nan_in_the_padding_has_no_effect(self, method):
        problem = problem_of()
        expected = Run(problem, method).train()
        padding = np.arange(5)[:, None] >= LENGTHS_OF_ROWS
        problem.arrays["x"][padding], problem.dy[padding] = np.nan, np.inf
        for found, clean in zip(Run(problem, method).train(), expected, strict=True):
            assert_all_close(found, clean, tolerance=0)

    def test_nan_stays_in_its_row_until_a_reset(self, method):
        problem = problem_of()
        problem.reset[:, 1] = [False, False, False, True, False]
        problem.arrays["x"][1, 1, 0] = np.nan
        y = Run(problem, method).train()[0]["y"]
        assert np.argwhere(np.isnan(y).any(2)).tolist() == [[1, 1], [2, 1]]
        np.testing.assert_allclose(y, by_oracle(problem)["y"], atol=1e-5)

    @pytest.mark.parametrize(("steps", "batch"), [(0, 5), (5, 0), (1, 5)])
    def test_no_steps_no_rows_and_one_step(self, method, steps, batch):
        assert_matches_reference(Run(problem_of(steps=steps, batch=batch, lengths=None), method))

    def test_absent_states_start_from_the_declared_values(self, method):
        problem = problem_of()
        del problem.arrays["state:0"]
        assert_matches_reference(Run(problem, method))

    def test_lengths_out_of_range_touch_no_other_memory(self, method):
        run = Run(problem_of(), method)
        run.extent = run.extent._replace(lengths=np.array([3, 1 << 40, -7, 1, 4]))
        assert_matches_reference(run)


def test_the_seed_is_read_from_memory_with_all_of_its_bits():
    problem = problem_of(**DROPOUTS)
    run, seed = Run(problem, "stepwise"), 0xFEDCBA9876543210
    run.extent = run.extent._replace(seed=seed)
    expected = problem.forward("reference", seed=seed)[0]
    np.testing.assert_allclose(run.train()[0]["y"], expected, atol=1e-5)
