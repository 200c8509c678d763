"""Cells with axes in nets, streams and NumPy training, against their own Python on plain arrays."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest

import recurra
import recurra.train
from axes_cells import (
    CELLS,
    Decoder,
    Filter,
    LiquidTimeConstant,
    Mamba2,
    problem_for,
    run_plainly,
    several,
)
from gradients import assert_all_close, assert_matches_finite_differences, random_problem
from random_cells import RandomCell, random_cell_problem
from recurra import CannotRun, SeqData, Spec, State, cells
from recurra.stack.spec import has_axes

slow = pytest.mark.slow
BACKENDS = ["reference", pytest.param("cpu", marks=slow)]
RAGGED = {"lengths": [2, 0, 5], "resets": True}
STACKS = {
    "plain": ({}, {}),
    "declared": ({"num_layers": 3, "bias": "none"}, {"state": False, "resets": True}),
    "reverse": ({"direction": "reverse", "fill": -2.0}, RAGGED),
    "both": ({"direction": "bidirectional", "num_layers": 2, "output_len": 3}, RAGGED),
    "summed": (
        {"direction": "bidirectional", "num_layers": 2, "merge": "sum", "merge_at": "end"},
        {"lengths": [5, 3, 4]},
    ),
}


def flat(y, state, *_):
    return dict(enumerate([*several(y), *state]))


def problem_of(cell, stack="plain", **options):
    own, call = STACKS[stack]
    return problem_for(Spec(cell, 2, 4, **{"dtype": "float64"} | own | options), **call)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_values(cell, stack, backend):
    problem = problem_of(cell, stack)
    found = flat(*problem.net(backend=backend)(**problem.call()))
    assert_all_close(found, dict(enumerate(run_plainly(problem))))


@pytest.mark.parametrize(
    ("cell", "stack", "backend", "recompute"),
    [
        *((cell, "plain", "reference", None) for cell in CELLS),
        (Decoder(), "reverse", "cpu", 2),
        pytest.param(Filter(), "declared", "reference", 3, marks=slow),
        pytest.param(Filter(), "summed", "reference", None, marks=slow),
        *(pytest.param(cell, "both", "cpu", n, marks=slow) for cell in CELLS for n in (None, 2)),
    ],
    ids=repr,
)
def test_gradients(cell, stack, backend, recompute):
    problem = problem_of(cell, stack)
    found = flat(*problem.forward(backend, recompute=recompute))
    assert_all_close(found, dict(enumerate(run_plainly(problem))))
    assert_matches_finite_differences(problem, backend, recompute=recompute)


class GRUWithAxes(cells.GRU):
    def step(self, p, x, h):
        return super().step(p, x, h).reshape(2, -1).T.T.reshape(-1) + 0 * h.max()


NOISE = {"dropout": 0.3, "input_dropout": 0.2, "recurrent_dropout": 0.25, "zoneout": 0.2}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("options", "recompute"),
    [
        (NOISE | {"direction": "bidirectional"}, None),
        (NOISE | {"layout": "packed", "direction": "reverse"}, 2),
        ({"layout": "packed", "direction": "bidirectional", "output_len": 2}, None),
        ({"layout": "batch_major", "input_mode": "skip", "output_len": 2, "fill": 3.0}, 3),
    ],
)
def test_every_option_does_what_it_does_for_vectors(options, recompute, backend):
    """The masks of dropout are the very same."""
    spec = Spec(cells.GRU(), 4, 4, 2, dtype="float64", **options)
    vectors = random_problem(spec, lengths=[5, 3, 1], resets=True)
    axes = replace(vectors, spec=replace(spec, cell=GRUWithAxes()))
    assert_all_close(flat(*axes.forward(backend)), flat(*vectors.forward("reference")))
    assert_all_close(axes.gradients(backend, recompute=recompute), vectors.gradients("reference"))
    call = {"x": axes.arrays["x"], "lengths": axes.lengths, "reset": axes.reset}
    nets = (
        recurra.Net(p.spec, p.weights, backend=b)
        for p, b in ((axes, backend), (vectors, "reference"))
    )
    assert_all_close(*(flat(*net(**call)) for net in nets))


class RandomWithAxes(RandomCell):
    def step(self, p, x, *states, **inputs):
        p.array("unused", (1, 1, 1))
        return super().step(p, x, *states, **inputs)


@pytest.mark.parametrize(
    ("backend", "seed"),
    [
        *(("reference", seed) for seed in range(6)),
        *(pytest.param("cpu", seed, marks=slow) for seed in range(6, 30)),
    ],
)
def test_a_random_cell_of_vectors_is_the_same_along_axes(backend, seed):
    vectors = random_cell_problem(seed)
    spec = replace(vectors.spec, cell=RandomWithAxes(**vars(vectors.spec.cell)))
    unused = {name: np.zeros((1, 1, 1)) for name in spec.parameters if name.startswith("unused")}
    axes = replace(vectors, spec=spec).changed(unused)
    assert has_axes(spec)
    assert_all_close(flat(*axes.forward(backend)), flat(*vectors.forward("reference")))
    assert_all_close(axes.gradients(backend), vectors.gradients("reference") | unused)


@slow
def test_zoneout_and_dropout_of_matrices_have_gradients():
    problem = problem_of(Filter(), "reverse", zoneout=0.4, input_dropout=0.2, recurrent_dropout=0.3)
    assert_matches_finite_differences(problem, "reference")
    kept = replace(problem, spec=replace(problem.spec, zoneout=(0, 1)), reset=None)
    np.testing.assert_array_equal(kept.forward("reference")[1][1], problem.state[1])


@pytest.mark.parametrize("frozen", [["x"], ["weights"], ["inputs", "state", "x", "score_l0"]])
def test_frozen_gradients_leave_the_others_as_they_were(frozen):
    problem = problem_of(Decoder(), num_layers=2)
    some, every = problem.gradients("reference", frozen=frozen), problem.gradients("reference")
    assert 0 < len(some) < len(every)
    assert_all_close(some, {name: every[name] for name in some})


@pytest.mark.parametrize("backend", BACKENDS)
def test_padding_reaches_nothing(backend):
    problem = problem_of(Filter(), "both")
    dirty = {name: problem.arrays[name].copy() for name in ("x", "input:sensors")}
    for array in dirty.values():
        array[np.arange(5)[:, None] >= problem.lengths] = np.nan
    assert_all_close(problem.changed(dirty).gradients(backend), problem.gradients(backend))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("steps", "batch"), [(0, 2), (3, 0)])
def test_no_steps_or_no_rows(steps, batch, backend):
    problem = problem_for(Spec(Decoder(), 2, 4, 2, dtype="float64"), steps, batch)
    y, state, tape = problem.forward(backend)
    assert [each.shape for each in y] == [(steps, batch, n) for n in (4, 4, 5)]
    assert_all_close(dict(enumerate(state)), dict(enumerate(problem.state)))
    expected = {name: np.zeros_like(array) for name, array in problem.arrays.items()}
    expected |= {f"state:{k}": array for k, array in enumerate(problem.dstate)}
    assert_all_close(problem.backward(tape), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cell", [Mamba2(), Decoder(), Filter()], ids=repr)
def test_a_stream_of_frames_and_chunks(cell, backend):
    problem = problem_of(cell, "declared")
    stream, x, pieces = problem.net(backend=backend).stream(3), problem.arrays["x"], []
    for when in 0, slice(1, 3), 3, 4:
        inputs = problem.inputs and {
            name: array if isinstance(cell.inputs[name], recurra.Fixed) else array[when]
            for name, array in problem.inputs.items()
        }
        y = several(stream.step(x[when], reset=problem.reset[when], inputs=inputs))
        pieces.append([each.reshape(-1, 3, each.shape[-1]) for each in y])
        stream = copy.copy(stream)
    found = flat(tuple(map(np.concatenate, zip(*pieces, strict=True))), stream.state)
    assert_all_close(found, dict(enumerate(run_plainly(problem))))


def test_a_stream_reorders_and_resets_matrices():
    problem = problem_of(Filter())
    stream = problem.net(backend="reference").stream(3)
    stream.state = problem.state
    stream.reorder([2, 2])
    stream.reset([0])
    np.testing.assert_array_equal(stream.state[1][0], [np.eye(3), problem.state[1][0, 2]])


@pytest.mark.parametrize("cell", [Decoder(), Filter()], ids=repr)
def test_other_layouts_and_types(cell):
    problem = problem_of(cell, dtype="float32")
    call, expected = problem.call(), run_plainly(problem)
    fixed = [name for name, form in cell.inputs.items() if isinstance(form, recurra.Fixed)]

    def run(options, sequence, rows=lambda a: a, state=lambda a: a):
        net = recurra.Net(replace(problem.spec, **options), problem.weights, backend="reference")
        inputs = {n: (rows if n in fixed else sequence)(a) for n, a in call["inputs"].items()}
        y, final = net(sequence(call["x"]), tuple(map(state, call["state"])), inputs=inputs)
        wanted = [*map(sequence, expected[:-2]), *map(state, expected[-2:])]
        assert_all_close(flat(y, final), dict(enumerate(wanted)), 1e-5)

    run({"layout": "batch_major"}, lambda a: a.swapaxes(0, 1))
    run({}, lambda a: a[:, 1], lambda a: a[1], lambda a: a[:, 1])


def test_seqdata_with_beams():
    problem = problem_for(Spec(Decoder(), 2, 4, dtype="float64"), 5, 4, lengths=[5, 1, 3, 2])
    x = np.ascontiguousarray(problem.arrays["x"].reshape(5, 2, 2, 2).swapaxes(1, 2))
    lengths = np.reshape(problem.lengths, (2, 2))
    data = SeqData(x, ("time", "beam", "batch", "vector"), lengths=lengths)
    y, state, tape = recurra.train.forward(
        problem.spec,
        problem.weights,
        data,
        problem.state,
        inputs=problem.inputs,
        backend="reference",
    )
    outputs = tuple(each.transposed().data.reshape(5, 4, -1) for each in y)
    assert_all_close(flat(outputs, state), dict(enumerate(run_plainly(problem))))
    dy = tuple(each.reshape(5, 2, 2, -1).swapaxes(1, 2) for each in problem.dy)
    found = tape.backward_data(dy, problem.dstate).inputs["memory"]
    np.testing.assert_allclose(found, problem.gradients("reference")["input:memory"], atol=1e-12)


def test_the_callers_own_arrays_and_a_shared_state():
    problem = problem_of(Filter())
    shared = tuple(array[:, 0] for array in problem.state)
    whole = {f"state:{k}": np.repeat(a[:, None], 3, 1) for k, a in enumerate(shared)}
    expected = problem.changed(whole).gradients("reference")
    problem = problem.changed({f"state:{k}": array for k, array in enumerate(shared)})
    final, sensors = (np.empty((1, 3, 3)), np.empty((1, 3, 3, 3))), np.empty((5, 3, 2, 3))
    buffer = np.empty(recurra.train.tape_size(problem.spec, 5, 3, backend="reference"))
    _, state, tape = problem.forward("reference", state_out=final, buffer=buffer)
    assert state[1] is final[1]
    np.testing.assert_allclose(final[1], run_plainly(problem.changed(whole))[2], atol=1e-12)
    found = tape.backward_data(problem.dy, problem.dstate, out=(None, None, {"sensors": sensors}))
    np.testing.assert_allclose(sensors, expected["input:sensors"], atol=1e-12)
    np.testing.assert_allclose(found.state[1], expected["state:1"].sum(1), atol=1e-12)
    with pytest.raises(ValueError, match=r"state_out\[1\] must be C-contiguous within each row"):
        problem.forward("reference", state_out=(final[0], final[1].swapaxes(2, 3)))


def test_a_large_state_is_not_kept_for_every_step():
    cell = recurra.cell([State("s", shape=(8, 128, 128))])(
        lambda p, x, s: ((s := 0.9 * s + recurra.math.outer(x, x)) @ x, s)
    )
    every_state = 4096 * 8 * 128 * 128
    assert recurra.train.tape_size(Spec(cell, 128, 1), 4096, 1) < every_state / 10


def test_an_output_with_no_gradient():
    problem = problem_of(Decoder())
    zeroed = replace(problem, dy=(0 * problem.dy[0], *problem.dy[1:])).gradients("reference")
    assert_all_close(replace(problem, dy=(None, *problem.dy[1:])).gradients("reference"), zeroed)
    with pytest.raises(ValueError, match="dy must be a tuple with an array for each of 3 outputs"):
        replace(problem, dy=problem.dy[0]).gradients("reference")


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("index", [-1, 3, 0.5, np.nan, np.inf])
def test_a_look_up_outside_its_table_fails_and_changes_no_state(index, backend):
    @recurra.cell
    def embedding(p, x, h):
        return x[0], h + p.array("table", (3, 2))[x[0]]

    table, spec = np.arange(6).reshape(3, 2), Spec(embedding, 1, 2)
    net = recurra.Net(spec, {"table_l0": table}, backend=backend)
    assert net([[2], [index]], lengths=[1])[1][0].tolist() == [[4, 5]]  # padding is not looked up
    stream = net.stream()
    stream.step([1])
    for frame, reset in ([index], None), ([index], True), ([[[0]], [[index]]], None):
        with pytest.raises(IndexError, match="look-up's index"):
            stream.step(frame, reset=reset)
    assert stream.state[0].tolist() == [[[2, 3]]]


def test_arguments_of_the_wrong_shape_are_named():
    problem = problem_of(Decoder())
    net, call = problem.net(backend="reference"), problem.call()
    inputs = call["inputs"] | {"memory": np.zeros((5, 3, 4, 3))}
    with pytest.raises(ValueError, match=r"inputs\['memory'\] has shape .*expected \(3, 4, 3\)"):
        net(**call | {"inputs": inputs})
    problem = problem_of(Filter())
    state = problem.state[0], problem.state[1].reshape(1, 3, 9)
    with pytest.raises(ValueError, match=r"state\[1\] has shape .*expected \(1, 3, 3, 3\)"):
        problem.net(backend="reference")(**problem.call() | {"state": state})


def test_options_that_are_not_implemented_are_refused():
    spec = Spec(LiquidTimeConstant(), 2, 4)
    weights, x = recurra.train.initial_weights(spec), np.zeros((2, 1, 2), np.float32)
    with pytest.raises(ValueError, match="weight_dtype='int8' is not implemented for a cell with"):
        replace(spec, weight_dtype="int8")
    with pytest.raises(CannotRun, match="cannot be forced on a cell with axes"):
        recurra.Net(spec, weights, algorithm="persistent_static")
    with pytest.raises(CannotRun, match="CUDA kernels do not take a cell with axes"):
        recurra.Net(spec, weights, backend="cuda")
    net = recurra.Net(spec, weights)
    assert net.explain(x).backend == "cpu"
    with pytest.raises(ValueError, match="not implemented for a cell with axes"):
        recurra.precision.compare(net, x)
    for ask in lambda: net.workspace_size(2, 1), lambda: net(x, workspace=np.empty(9, np.uint8)):
        with pytest.raises(CannotRun, match="workspace is not implemented"):
            ask()


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_pickles(cell):
    problem = problem_of(cell, "both")
    net = problem.net(backend="reference")
    again = pickle.loads(pickle.dumps(net))
    assert again.spec == net.spec
    assert_all_close(flat(*again(**problem.call())), flat(*net(**problem.call())), 0)


def test_zoneout_leaves_an_infinite_start():
    cell = recurra.cell([State("top", [-np.inf, 4])])(
        lambda p, x, top: recurra.math.maximum(top, x)
    )
    net = recurra.Net(Spec(cell, 2, 2, zoneout=0.5), {}, backend="reference")
    assert net([[2, 6], [4, 0]])[0].tolist() == [[2, 5], [3, 5]]
