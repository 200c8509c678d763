"""The planner's decisions, for GPUs that need not be here."""

import itertools

import pytest

import recurra
from emulated import Run
from emulator import SMALL, Emulator
from gradients import random_problem
from nets import SHIPPED
from recurra.backends.cuda.hardware import A100, H100
from recurra.backends.cuda.plan import METHODS
from recurra.backends.cuda.program import CudaProgram
from recurra.backends.interface import CannotRun
from recurra.stack import schedule


def program(hidden, algorithm="auto", hardware=H100, precision="float16", cell="lstm", **options):
    spec = recurra.Spec(SHIPPED[cell], hidden, hidden, **options)
    return CudaProgram(schedule.inference(spec), precision, hardware, algorithm)


@pytest.mark.parametrize(
    ("hardware", "hidden", "fitting"),
    [
        (H100, 128, {"block", "cluster", "grid"}),
        (H100, 256, {"cluster", "grid"}),
        (H100, 512, {"cluster", "grid"}),
        (H100, 1024, {"grid"}),
        (H100, 2048, set()),
        (A100, 128, {"block", "grid"}),
        (A100, 1024, {"grid"}),
    ],
)
def test_what_fits_a_16_bit_lstm_in_both_directions_of_training(hardware, hidden, fitting):
    spec = recurra.Spec(SHIPPED["lstm"], hidden, hidden)
    for which, batch in itertools.product(schedule.training(schedule.inference(spec))[:2], (1, 64)):
        fit = {m for m in METHODS if not CudaProgram(which, "float16", hardware, m).obstacle(batch)}
        assert fit == {"stepwise", *fitting}


def test_a_plan_says_why_each_other_method_was_not_taken():
    (plan,) = program(512, hardware=A100).plans(8)
    assert plan.method == "grid"
    assert "estimated to take" in plan.refusals["stepwise"]
    assert "registers in each, of 255" in plan.refusals["block"]
    assert plan.refusals["cluster"] == "clusters need sm_90, and this is sm_80"
    choice = program(512, hardware=A100).explain(schedule.Extent(1, 8))
    assert choice.algorithm == "persistent_static"
    assert all(why in choice.reason for why in plan.refusals.values())


@pytest.mark.parametrize(
    ("chosen", "reason"),
    [
        (lambda: program(2048, "persistent_static"), "does not fit layer 0.*block.*cluster.*grid"),
        (lambda: program(64, "grid", H100._replace(cooperative=False)), "cooperative"),
        (lambda: program(64, "block", H100._replace(shared_bytes=1024)), "shared memory, of 1024"),
        (lambda: program(64, "grid", cell="mingru"), "nothing to exchange"),
        (lambda: program(64, dtype="float64"), "float32, not float64"),
        (lambda: program(64, hardware=A100._replace(capability=75)), "sm_80 or later"),
    ],
)
def test_what_cannot_run_is_refused_before_anything_is_touched(chosen, reason):
    with pytest.raises(CannotRun, match=reason) as error:
        chosen().run(schedule.Extent(3, 4), {}, {}, None, object())
    assert chosen().obstacle(4) == str(error.value)


def test_clusters_are_planned_by_how_many_the_gpu_can_hold():
    def team(clusters):
        return program(256, "cluster", H100._replace(clusters=clusters)).plans(16)[0].team

    assert team(H100.clusters).blocks == 16
    assert team((66, 32, 15)).blocks == team((66, 32, 15, 1)).blocks == 8
    assert "no room for a cluster" in program(256, "cluster", H100._replace(clusters=())).obstacle(
        1
    )


def test_a_call_past_the_limit_is_refused():
    with pytest.raises(CannotRun, match="over a GPU's limit"):
        program(8).run(schedule.Extent(1 << 20, 1 << 11), {}, {}, None, object())


def test_unknown_names_are_refused():
    with pytest.raises(ValueError, match="algorithm must be one of"):
        program(8, "quick")
    with pytest.raises(ValueError, match="precision must be one of"):
        program(8, precision="float64")


def test_the_common_algorithms_are_explained_under_their_names():
    for algorithm in ("standard", "persistent_static", "persistent_dynamic"):
        assert program(64, algorithm).explain(schedule.Extent(1, 5)).algorithm == algorithm
    assert program(4096).explain(schedule.Extent(1, 5)).algorithm == "standard"


def test_a_loop_without_products_is_persistent_at_any_width():
    (plan,) = program(100_000, cell="indrnn").plans(2)
    assert plan.method == "block"


def test_static_kernels_serve_many_batches_and_dynamic_ones_one():
    static, dynamic = (program(64, f"persistent_{kind}") for kind in ("static", "dynamic"))
    assert len({kernel for batch in range(1, 65) for kernel in static.kernels(batch)}) <= 7
    assert dynamic.kernels(5) != dynamic.kernels(6)


def test_an_lstm_layer_takes_few_launches_and_products():
    spec = recurra.Spec(SHIPPED["lstm"], 7, 21, direction="bidirectional", dtype="float64")
    run = Run(random_problem(spec, 6, 11), "block")
    run.train()
    loops = [grid for kernel, grid in run.emulator.launches if "persistent" in kernel.label]
    assert [directions for _, directions in loops] == [2, 2]
    assert len(run.emulator.launches) == 6
    assert len(run.device.library.products) == 2 * 4  # the input's, its gradient, and two matrices'


def test_directions_take_turns_where_a_grid_has_room_for_one():
    spec = recurra.Spec(SHIPPED["rnn"], 7, 21, direction="bidirectional", dtype="float64")
    run = Run(random_problem(spec), "grid", emulator=Emulator(SMALL._replace(multiprocessors=2)))
    run.forward()
    assert [grid for kernel, grid in run.emulator.launches if kernel.cooperative] == [(2, 1)] * 2
