"""A GPU may refuse a launch that its attributes allow, as when it is shared."""

import pytest

import recurra
from emulated import Run, assert_matches_reference
from emulator import Emulator
from gradients import random_problem
from nets import SHIPPED
from recurra.backends.cuda.device import LaunchRefused
from recurra.backends.cuda.program import CudaProgram
from recurra.backends.interface import CannotRun
from recurra.stack import schedule


class Crowded(Emulator):
    """Refuses the kernels whose labels hold `word`, once it has run `allowed` of them."""

    def __init__(self, word, allowed=0):
        super().__init__()
        self.word, self.allowed, self.refusals = word, allowed, 0

    def launch(self, kernel, *rest):
        if self.word in kernel.label:
            if not self.allowed:
                self.refusals += 1
                raise LaunchRefused("no room")
            self.allowed -= 1
        super().launch(kernel, *rest)


def problem(**options):
    spec = recurra.Spec(SHIPPED["rnn"], 7, 7, dtype="float64", **options)
    return random_problem(spec, 3, 2, lengths=[3, 2])


@pytest.mark.parametrize("allowed", [0, 1, 3])
def test_the_next_method_takes_over_from_any_layer_forward_or_backward(allowed, caplog):
    emulator = Crowded("persistent", allowed)
    assert_matches_reference(Run(problem(num_layers=2), "auto", emulator=emulator))
    assert emulator.refusals and "the block method cannot run layer" in caplog.text


def test_a_refused_method_is_explained_and_not_tried_again():
    run = Run(problem(), "auto", emulator=(emulator := Crowded("persistent kernel (block")))
    program = CudaProgram(schedule.inference(run.spec, True), "float32", emulator.hardware)
    run.program = lambda which: program
    assert (run.forward()["y"] == run.forward()["y"]).all() and emulator.refusals == 1
    (plan,) = program.plans(2)
    assert (plan.method, plan.refusals["block"]) == ("cluster", "no room")


def test_with_no_method_left_it_is_an_error():
    with pytest.raises(CannotRun, match=r"'grid' does not fit layer 0 \(grid: no room\)"):
        Run(problem(), "grid", emulator=Crowded("persistent")).forward()
    with pytest.raises(LaunchRefused):
        Run(problem(), "stepwise", emulator=Crowded("stepwise")).forward()
