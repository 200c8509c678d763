"""A session that compiles its model whole: when it does, what it accepts, and its streams."""

import gc
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import onnx_real
from onnx_graphs import options, stock
from recurra.base import timing
from recurra.cli import app
from recurra.loading.onnx.whole import model as limits
from recurra.onnx import InferenceSession
from recurra.onnx.runtime import whole
from whole_models import (
    STREAMING_STATES,
    Graph,
    assert_same,
    decoder_model,
    frame_by_frame,
    keras_loop,
    on_stock,
    streaming_model,
)

MODEL, FEED = streaming_model()


def verdicts(session):
    return {report.name: report.reason for report in session.explain(whole=True)}


def taken(session):
    return [name for name, reason in verdicts(session).items() if not reason]


def alone(model, feed, **named):
    """A session that has compiled its model, and can no longer call ONNX Runtime."""
    session = InferenceSession(model, options(), **named)
    session.run(None, feed)
    assert len(taken(session)) == 1, verdicts(session)
    session._sess = None
    return session


def test_it_needs_no_onnx_runtime_after_the_first_call_and_gives_fresh_arrays():
    session, expected = alone(MODEL, FEED), on_stock(MODEL, FEED)
    assert taken(session) == ["x [1, 1, 10], cache [1, 2, 10], h [1, 1, 12], c [1, 1, 12]"]
    first = session.run(None, FEED)
    session.run([], {name: -array for name, array in FEED.items()})
    assert_same(first, expected)
    assert all(array.flags.owndata and array.flags.writeable for array in first)
    assert_same(
        session.run(["c_out", "y"], dict(reversed(FEED.items()))), [expected[3], expected[0]]
    )


def test_a_plain_explanation_has_the_recurrent_nodes_alone_before_and_after_a_run():
    (before,), (after,) = InferenceSession(MODEL).explain(), alone(MODEL, FEED).explain()
    assert before == after and after.spec.hidden_size == 12


def test_arrays_of_any_strides():
    session, expected = alone(MODEL, FEED), on_stock(MODEL, FEED)
    odd = np.frombuffer(b"\0" + FEED["h"].tobytes(), np.float32, offset=1).reshape(1, 1, 12)
    for change in (
        {"x": FEED["x"].repeat(2, 2)[..., ::2]},
        {"cache": np.asfortranarray(FEED["cache"])},
        {"h": odd},
    ):
        assert_same(session.run(None, FEED | change), expected)


@pytest.mark.parametrize(
    ("names", "change"),
    [
        (None, {"x": np.ones((1, 1, 11), np.float32)}),
        (None, {"x": np.ones((1, 10), np.float32)}),
        (None, {"x": np.ones((1, 1, 10))}),
        (None, {"x": np.ones((1, 1, 10), np.int32)}),
        (None, {"x": "text"}),
        (None, {"other": FEED["x"]}),
        (None, {"h": ..., "other": FEED["h"]}),
        (["y", "nothing"], {}),
        ("y", {}),
    ],
)
def test_a_bad_call_fails_as_in_stock(names, change):
    feed, errors = {k: a for k, a in (FEED | change).items() if a is not ...}, []
    for session in stock(MODEL), InferenceSession(MODEL, options()):
        session.run(None, FEED)
        with pytest.raises(Exception) as caught:
            session.run(names, feed)
        errors.append((caught.type, str(caught.value).splitlines()[0]))
    assert errors[0] == errors[1]


def test_lists_and_run_options_go_to_onnx_runtime():
    session, expected = InferenceSession(MODEL, options()), on_stock(MODEL, FEED)
    assert_same(session.run(None, FEED | {"x": FEED["x"].tolist()}), expected)
    assert_same(session.run(None, FEED, onnxruntime.RunOptions()), expected)
    assert len(verdicts(session)) == 2 and not taken(session)


def test_many_threads():
    session = alone(MODEL, FEED)
    feeds = [{name: array * (k / 8) for name, array in FEED.items()} for k in range(8)]
    expected = [session.run(None, feed) for feed in feeds]

    def agrees(k):
        results = (session.run(None, feeds[k]) for _ in range(300))
        return all(all(map(np.array_equal, got, expected[k])) for got in results)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(agrees, range(8)))


def test_a_session_that_dies_in_a_cycle_frees_its_code():
    session = alone(MODEL, FEED)
    session.itself, program = session, weakref.ref(session._whole.latest.__self__)
    del session
    gc.collect()
    assert program() is None


def open_model():
    g = Graph()
    return g.model(g.Sigmoid(g.Neg(g.input("x", 1, declared=["n"]))))


def test_shapes_that_keep_changing_compile_nothing_more_and_a_settled_one_does():
    session = InferenceSession(open_model(), options())
    for length in [*range(1, 30)] * 20:
        (y,) = session.run(None, {"x": np.zeros(length, np.float32)})
        assert y.tolist() == [0.5] * length
    assert taken(session) == ["x [1]"]
    for length in [40, 41] * 100:
        session.run(None, {"x": np.zeros(length, np.float32)})
    assert taken(session) == ["x [1]", "x [40]", "x [41]"]


def test_variants_are_bounded(monkeypatch):
    monkeypatch.setattr(whole, "MAX_VARIANTS", 2)
    session = InferenceSession(open_model(), options())
    for length in 1, 40, 41:
        assert session.stream({}).run({"x": np.zeros(length, np.float32)})[0].shape == (length,)
    assert taken(session) == ["x [1]", "x [40]"]
    assert verdicts(session)["further feeds"] == "2 variants have been tried"


def test_a_sequence_of_open_length_is_compiled_only_once_it_has_settled():
    model, feed = keras_loop()
    alone(model, feed)
    proto = onnx.load_from_string(model)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "steps"
    session = InferenceSession(proto.SerializeToString(), options())
    counts = [len(session.run(None, feed)) and len(taken(session)) for _ in range(16)]
    assert counts == [0] * 15 + [1]


def test_an_integer_that_chooses_a_branch_is_compiled_in():
    g, yes, no = Graph(), Graph(1, "yes_"), Graph(2, "no_")
    x, rate = g.input("x", 4), g.input("rate", array=np.array(16000))
    branches = {"then_branch": yes.graph(yes.Neg(x)), "else_branch": no.graph(no.Exp(x))}
    model = g.model(g.If(g.Equal(rate, 16000), **branches))
    session, feeds = InferenceSession(model, options()), [g.feed, g.feed | {"rate": np.array(8000)}]
    expected = [on_stock(model, feed) for feed in feeds]
    for k in [0, 1] * 20:
        assert_same(session.run(None, feeds[k]), expected[k])
    assert taken(session) == ["x [4], rate=16000", "x [4], rate=8000"]


def test_other_integers_are_data():
    model, feed = decoder_model()
    session = alone(model, feed)
    for token in range(-11, 11):
        given = feed | {"token": np.array([token]), "count": np.array([token], np.int32)}
        assert_same(session.run(None, given), on_stock(model, given))


@pytest.mark.parametrize("earlier_calls", [0, 1])
def test_integers_out_of_range_go_to_onnx_runtime(earlier_calls):
    model, feed = decoder_model()

    def run(**change):
        session = InferenceSession(model, options())
        for _ in range(earlier_calls):
            session.run(None, feed)
        results = session.run(["count_out"], feed | change)
        assert "out of range" in verdicts(session)["some calls"]
        assert len(taken(session)) == earlier_calls  # none is kept that could not be compared
        return results

    for count in 2**24 - 1, 2**24 + 1, -(2**31):
        assert run(count=np.array([count], np.int32)) == [count + 1]
    for token in 11, -12, 2**32:
        with pytest.raises(Exception, match="out of data bounds"):
            run(token=np.array([token]))


def test_a_count_that_stays_out_of_range_is_not_computed_twice(monkeypatch):
    model, feed = decoder_model()
    session = InferenceSession(model, options())
    session.run(None, feed)
    program = session._whole.latest.__self__
    monkeypatch.setattr(program, "_entry", entry := mock.Mock(wraps=program._entry))
    for count in range(2**24, 2**24 + 200):
        results = session.run(None, feed | {"count": np.array([count], np.int32)})
        assert results[-1] == count + 1
    assert entry.call_count <= 4
    for _ in range(100):
        session.run(None, feed)
    assert entry.call_count > 30


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (
            lambda g: g.Det(g.Neg(g.input("x", 2, 2))),
            "Det 'n1_0': Recurra does not compile this operator",
        ),
        (lambda g: g.MatMul(g.input("x", 128, 128), g.weight(128, 128)), "its operators are large"),
        (lambda g: g.Mul(g.input("x", 1), g.weight(20_000)), "it is larger than 0 MiB"),
    ],
)
def test_what_is_left_is_explained(build, reason, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 70_000)
    g = Graph()
    session = InferenceSession(model := g.model(build(g)), options())
    assert_same(session.run(None, g.feed), on_stock(model, g.feed))
    assert session.explain(whole=True)[0].reason.startswith(reason) and not taken(session)


def test_a_large_branch_that_may_be_skipped_is_left():
    g, yes, no = Graph(), Graph(1, "yes_"), Graph(2, "no_")
    x = g.input("x", 1, 512)
    large = yes.graph(yes.MatMul(x, yes.weight(512, 512)))
    loud = g.Greater(g.ReduceMax(x, keepdims=0), 0.0)
    model = g.model(g.If(loud, then_branch=large, else_branch=no.graph(no.Neg(x))))
    (session := InferenceSession(model, options())).run(None, g.feed)
    assert verdicts(session)["x [1, 512]"].startswith("both branches of an If")


def test_a_variant_that_is_slower_than_onnx_runtime_is_dropped(monkeypatch):
    clock, run = [0.0], whole.FrameProgram.run

    def slow(program, feed):
        clock[0] += 1
        return run(program, feed)

    monkeypatch.setattr(timing, "time", mock.Mock(thread_time=lambda: clock[0]))
    monkeypatch.setattr(whole, "is_slower", timing.is_slower)
    monkeypatch.setattr(whole.FrameProgram, "run", slow)
    session = InferenceSession(MODEL, options())
    assert_same(session.run(None, FEED), on_stock(MODEL, FEED))
    assert [*verdicts(session).values()] == ["ONNX Runtime was timed to be faster"]


def test_a_failed_compile_leaves_the_call_to_onnx_runtime(monkeypatch, caplog):
    monkeypatch.setattr(whole, "FrameProgram", lambda *_: 1 / 0)
    session = InferenceSession(MODEL, options())
    for _ in range(2):
        assert_same(session.run(None, FEED), on_stock(MODEL, FEED))
    assert (
        "ZeroDivisionError" in session.explain(whole=True)[-1].reason and len(caplog.messages) == 1
    )


def test_an_initializer_that_the_options_replace():
    g = Graph()
    model = g.model(g.Mul(g.input("x", array=np.zeros(3, np.float32)), g.weight(3)))
    ones = onnxruntime.OrtValue.ortvalue_from_numpy(np.ones(3, np.float32))
    (given := options()).add_initializer("c0", ones)
    session = InferenceSession(model, given)
    session.run(None, g.feed)
    assert session.run(None, {"x": np.full(3, 2, np.float32)})[0].tolist() == [2, 2, 2]
    assert "options replace" in session.explain(whole=True)[0].reason


def test_the_files_may_go_once_the_session_is_made(tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(onnx.load_from_string(MODEL), path, save_as_external_data=True, size_threshold=100)
    session = InferenceSession(path)
    for file in tmp_path.iterdir():
        file.unlink()
    assert_same(session.run(None, FEED), on_stock(MODEL, FEED))
    assert taken(session)


@pytest.mark.parametrize("weight_dtype", ["float16", "bfloat16"])
def test_narrow_weights_are_rounded_and_take_half_the_room(weight_dtype):
    import ml_dtypes

    def model(rounding):
        g = Graph()
        scales = 2.0 ** g.random.integers(-26, 1, (64, 48))  # down among float16's subnormals
        matrix = (g.random.uniform(-1, 1, (64, 48)) * scales).astype(np.float32)
        return g.model(
            g.MatMul(g.input("x", array=np.eye(64, dtype=np.float32)), rounding(matrix))
        ), g.feed

    plain, feed = model(lambda a: a)
    rounded, _ = model(
        lambda a: a.astype(getattr(ml_dtypes, weight_dtype, np.float16)).astype(a.dtype)
    )
    sessions = alone(plain, feed, weight_dtype=weight_dtype), alone(plain, feed)
    np.testing.assert_array_equal(sessions[0].run(None, feed), on_stock(rounded, feed))
    assert [s._whole.latest.__self__._weights.size for s in sessions] == [64 * 48 * 2, 64 * 48 * 4]


@pytest.mark.parametrize("profiled", [False, True])
def test_a_stream_keeps_the_state(profiled, tmp_path):
    settings = options(enable_profiling=profiled, profile_file_prefix=str(tmp_path / "profile"))
    session, (_, feed) = InferenceSession(MODEL, settings), streaming_model(batch=2)
    frames = [{"x": feed["x"] * k} for k in range(5)]
    zeros = {name: 0 * array for name, array in feed.items()}
    run, names = stock(MODEL).run, ["y", *STREAMING_STATES]
    expected = frame_by_frame(lambda f: run(None, zeros | f), frames, STREAMING_STATES, names)
    stream = session.stream(STREAMING_STATES)
    assert_same([stream.run(frame)[0] for frame in frames[:3]], expected[:3])
    saved = stream.state
    with pytest.raises(Exception, match="invalid dimensions"):
        stream.run({"x": feed["cache"]})
    assert_same(stream.run(frames[3]), expected[3:4])
    stream.reset()
    assert_same([stream.run(frame)[0] for frame in frames[:2]], expected[:2])
    assert_same(stream.run(frames[3] | saved), expected[3:4])
    assert bool(taken(session)) != profiled


def test_a_wrong_pair_of_states_gets_the_likely_ones():
    with pytest.raises(
        ValueError, match=r"'h_out' \[1, .*probably cache_out=cache, h_out=h, c_out=c"
    ):
        InferenceSession(MODEL, options()).stream({"h": "h_out"})


def test_inspect_tells_of_the_whole_model(tmp_path):
    def inspect(model, *flags):
        (path := tmp_path / "model.onnx").write_bytes(model)
        return CliRunner().invoke(app, ["inspect", str(path), "--seconds", "0", *flags]).output

    assert json.loads(inspect(MODEL, "--shape", "batch=1", "--json"))["whole"]["taken"]
    g = Graph()
    assert "left, as Det 'n0_0'" in inspect(g.model(g.Det(g.input("x", 2, 2))))
    assert "give --shape x=N" in inspect(open_model())


@pytest.mark.slow
@pytest.mark.parametrize("name", onnx_real.STREAMING)
def test_published_models(name):
    load, inputs, states = onnx_real.STREAMING[name]
    feeds, reference = [onnx_real.noise(inputs, seed) for seed in range(30)], stock(model := load())
    names = [output.name for output in reference.get_outputs()]
    got, expected = (
        frame_by_frame(lambda feed, s=session: s.run(None, feed), feeds, states, names)
        for session in (alone(model, feeds[0]), reference)
    )
    assert_same(got, expected)
