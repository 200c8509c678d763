"""The `Program` interface as an adapter uses it: tapes, recomputation and bound calls."""

import numpy as np
import pytest

from nets import SHIPPED, random_weights
from recurra import Spec, cells
from recurra.backends import dispatch
from recurra.base.threads import Threads
from recurra.stack import schedule
from recurra.stack.schedule import Extent

DEEP = Spec(cells.LSTM(), 3, 5, 3, direction="bidirectional", dropout=0.3, dtype="float64")
LENGTHS = np.array([7, 5, 5, 1])
EXTENTS = {
    "ragged": Extent(7, 4, LENGTHS[::-1].copy(), seed=5),
    "packed": Extent(7, 4, LENGTHS, np.array([0, 4, 7, 10, 13, 16, 17]), seed=5),
    "no steps": Extent(0, 4),
    "no rows": Extent(7, 0),
}


def train(spec, extent, backend, recompute=None, frozen=(), stored=None, threads=(1, 1)):
    """All results of a call with history, resets and no initial state; and its tape."""
    rng, dtype = np.random.default_rng(0), spec.dtype
    both = schedule.training(
        schedule.inference(spec, True, True), frozenset(frozen), recompute=recompute
    )
    forward, backward = (dispatch.program(one, backend) for one in both[:2])
    passes, states = spec.num_layers * spec.directions, [s.name for s in spec.cell.states]
    widths = {"y": spec.output_size} | {f"history:{s}": passes * spec.hidden_size for s in states}
    arrays = random_weights(spec)
    arrays = {name: np.array(array, dtype) for name, array in arrays.items()}
    weights = {n: a.ctypes.data for n, a in arrays.items()} if backend == "cpu" else arrays

    def unset(shape):
        return np.full(shape, np.nan, dtype)

    x = rng.normal(size=extent.shape(spec.input_size)).astype(dtype)
    reset, tape = rng.random(extent.shape(1)) < 0.2, unset(forward.tape_size(extent))
    results = {name: unset(extent.shape(width)) for name, width in widths.items()}
    results["final:h"] = unset((passes, extent.batch, spec.hidden_size))
    given = {"x": x, "reset": reset, "tape": tape, "initial:h": None}
    forward.run(extent, given | results, weights, None, Threads(threads[0]))

    saved = stored(tape) if stored else tape.copy()
    saved.flags.writeable, before = False, saved.tobytes()
    given = {f"d:{n}": rng.normal(size=extent.shape(w)).astype(dtype) for n, w in widths.items()}
    given |= {"reset": reset, "tape": saved}
    found = {"final:d:h": np.zeros_like(results["final:h"])}
    found |= {} if "x" in frozen else {"d:x": unset(x.shape)}
    gradients = {name: np.zeros_like(a) for name, a in arrays.items() if name not in frozen}
    for _ in range(2):
        backward.run(extent, given | found, weights, gradients, Threads(threads[1]))
    assert saved.tobytes() == before
    return results | found | gradients, tape


@pytest.mark.parametrize("frozen", [(), ("x", "weight_hh_l1")])
@pytest.mark.parametrize("extent", EXTENTS.values(), ids=EXTENTS)
def test_recomputation_gives_what_a_whole_tape_gives(extent, frozen, backend):
    expected, _ = train(DEEP, extent, "reference", frozen=frozen)
    for recompute in None, 3, 100:
        found, tape = train(DEEP, extent, backend, recompute, frozen)
        assert np.isfinite(tape).all()
        for name, array in expected.items():
            np.testing.assert_allclose(found[name], array, rtol=0, atol=1e-12, equal_nan=False)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize(
    ("name", "size"), [*((name, 19) for name in SHIPPED), *((min(SHIPPED), n) for n in (3, 9))]
)
def test_a_forward_run_writes_every_element_of_its_tape(name, size, threads):
    """The scratch memory and the tape hold NaN before, and x's columns are not adjacent."""
    spec = Spec(SHIPPED[name], size, size, input_dropout=0.2, zoneout=0.1)
    forward = schedule.training(schedule.inference(spec, True)).forward
    program = dispatch.program(forward, "cpu", "persistent_static" if threads > 1 else "auto")
    extent, weights = Extent(5, 3, np.array([5, 2, 4])), random_weights(spec)
    widths = {"x": size, "y": spec.output_size, **forward.inputs}
    buffers = {n: np.ones(extent.shape(2 * w), np.float32)[..., ::2] for n, w in widths.items()}
    buffers["tape"] = tape = np.full(program.tape_size(extent), np.nan, np.float32)
    size = program.workspace_size(extent, Threads(threads), packed=False)
    buffers["workspace"] = np.full(size, 255, np.uint8)
    program.run(extent, buffers, weights, None, Threads(threads))
    assert not np.isnan(tape).any()


def rounded(levels, shifted):
    def stored(tape):
        low = tape.min() if shifted else 0
        step = np.abs(tape - low).max() / levels
        return np.round((tape - low) / step) * step + low

    return stored


WIDE = Spec(cells.GRU(), 37, 171)


@pytest.mark.parametrize(("batch", "threads"), [(30, (3, 1)), (30, (1, 2)), (1, (2, 2))])
def test_a_tape_survives_rounding_and_a_new_thread_count(batch, threads):
    extent = Extent(20, batch)
    expected, _ = train(WIDE, extent, "reference")
    for levels, shifted in (127, False), (255, True), (32767, False):
        found, tape = train(WIDE, extent, "cpu", stored=rounded(levels, shifted), threads=threads)
        assert np.abs(tape).max() < 10
        for name, array in expected.items():
            assert np.linalg.norm(found[name] - array) <= 10 / levels * np.linalg.norm(array)


@pytest.mark.parametrize("junk", [np.nan, np.inf, -1e30, 0, 1])
def test_no_tape_leads_the_backward_run_astray(junk):
    found, _ = train(WIDE, Extent(20, 30), "cpu", stored=lambda tape: np.full_like(tape, junk))
    assert not np.isnan(found["y"]).any()


@pytest.mark.parametrize("threads", [None, Threads(2)])
@pytest.mark.parametrize(("steps", "batch"), [(1, 2), (20, 30), (3, 0)])
def test_a_bound_call_reads_live_weights_in_any_order(steps, batch, threads, backend):
    rng, extent, weights = np.random.default_rng(0), Extent(steps, batch), random_weights(WIDE)
    program, oracle = (
        dispatch.program(schedule.inference(WIDE), b) for b in (backend, "reference")
    )
    weights = {name: np.array(weights[name], np.float32) for name in sorted(weights)}
    run = program.bind(extent, ["y", *weights, "x"], threads=threads)
    x = rng.normal(size=extent.shape(37)).astype(np.float32)
    y, expected = np.zeros((2, *extent.shape(171)), np.float32)
    for _ in range(2):
        run(y, *(w.ctypes.data if backend == "cpu" else w for w in weights.values()), x)
        oracle.run(extent, {"x": x, "y": expected}, weights)
        np.testing.assert_allclose(y, expected, atol=1e-5)
        weights["weight_ih_l0"] *= -0.5
