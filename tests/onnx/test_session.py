"""The session as a stand-in for ONNX Runtime's: its methods, bad input, threads and lifetime."""

import gc
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from onnx_graphs import Case, assert_agree, options, ours
from platforms import needs_linux
from processes import run_python
from recurra.onnx import InferenceSession
from recurra.onnx.runtime import host
from recurra.onnx.runtime.replacement import Replacement

RAGGED = Case("LSTM", {"direction": "bidirectional"}, ["P"])


def test_paths_bytes_and_shared_options(tmp_path):
    model, feed, shared = RAGGED.model().SerializeToString(), RAGGED.feed(), options()
    (path := tmp_path / "model.onnx").write_bytes(model)
    first = InferenceSession(model)
    for source, settings in (
        (path, shared),
        (str(path), shared),
        (model, first.get_session_options()),
    ):
        session = InferenceSession(source, settings, providers=[("CPUExecutionProvider", {})])
        assert isinstance(session, onnxruntime.InferenceSession) and session.explain()[0].taken
        assert_agree(session.run(["Y_c"], feed), RAGGED.expected(feed)[2:])
    assert path.read_bytes() == model


def test_the_other_ways_to_run():
    session, feed = ours(RAGGED.model(), threads=2), RAGGED.feed()
    expected, binding = RAGGED.expected(feed), session.io_binding()
    results = [np.full(array.shape, np.nan, np.float32) for array in expected]
    for name, array in feed.items():
        binding.bind_cpu_input(name, array)
    for name, array in zip(RAGGED.outputs, results, strict=True):
        binding.bind_output(name, "cpu", 0, np.float32, array.shape, array.ctypes.data)
    session.run_with_iobinding(binding)
    assert_agree(results, expected)

    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in feed.items()}
    assert_agree([one.numpy() for one in session.run_with_ort_values(None, values)], expected)

    done, later = threading.Event(), []
    session.run_async(None, feed, lambda got, *_: (later.extend(got), done.set()), None)
    assert done.wait(60)
    assert_agree(later, expected)

    session.set_providers(["CPUExecutionProvider"])
    gc.collect()
    assert session.explain()[0].taken
    assert_agree(session.run(None, feed), expected)


def test_a_node_calls_no_python_of_ours():
    session, feed, files = ours(RAGGED.model()), RAGGED.feed(), set()
    sys.setprofile(lambda frame, event, _: event == "call" and files.add(frame.f_code.co_filename))
    try:
        session.run(None, feed)
    finally:
        sys.setprofile(None)
    others = {file for file in files if "onnxruntime" not in file and "<" not in file}
    assert others == {InferenceSession.run.__code__.co_filename}  # which passes the call on


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("X", (5, 3), "X has 2 axes; expected 3"),
        ("X", (1, 5, 3, 5), "X has 4 axes; expected 3"),
        ("X", (), "X has 0 axes; expected 3"),
        ("X", (5, 3, 4), "X has size 4 along axis 2; expected 5"),
        ("initial_h", (1, 3, 6), "initial_h has size 1 along axis 0; expected 2"),
        ("initial_h", (2, 4, 6), "initial_h has size 4 along axis 1; expected 3"),
        ("initial_c", (2, 3, 0), "initial_c has size 0 along axis 2; expected 6"),
        ("initial_c", (3, 6), "initial_c has 2 axes; expected 3"),
        ("sequence_lens", (2,), "sequence_lens has size 2 along axis 0; expected 3"),
        ("sequence_lens", (3, 1), "sequence_lens has 2 axes; expected 1"),
    ],
)
def test_wrong_shapes(name, shape, message):
    session, feed = ours(RAGGED.model()), RAGGED.feed()
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, feed | {name: np.ones(shape, feed[name].dtype)})
    assert_agree(session.run(None, feed), RAGGED.expected(feed))


@pytest.mark.parametrize("length", [6, -1, 2**31 - 1, -(2**31)])
def test_bad_lengths(length):
    feed = RAGGED.feed() | {"sequence_lens": np.array([5, length, 3], np.int32)}
    with pytest.raises(InvalidArgument, match=rf"sequence_lens\[1\] is {length}; expected 0 to 5"):
        ours(RAGGED.model()).run(None, feed)


def test_a_state_of_the_wrong_type():
    feed = RAGGED.feed()
    feed["initial_c"] = feed["initial_c"].astype(np.float16)
    with pytest.raises(InvalidArgument, match="initial_c has ONNX type 10; expected 1"):
        ours(RAGGED.model(inputs=feed)).run(None, feed)


@pytest.mark.parametrize("layout", [0, 1])
@pytest.mark.parametrize(
    "absent", [["P"], ["P", "sequence_lens"], ["P", "sequence_lens", "initial_h"]]
)
def test_no_steps_and_no_rows(absent, layout):
    case = Case("LSTM", {"direction": "bidirectional", "layout": layout}, absent)
    session = ours(case.model())
    for steps, batch in (0, 3), (5, 0), (0, 0):
        feed = case.feed(steps, batch)
        assert_agree(session.run(None, feed), case.expected(feed), 0)


def test_nothing_in_the_padding_matters_and_nan_in_a_step_stays_in_its_row():
    session, feed = ours(RAGGED.model()), RAGGED.feed()
    feed["sequence_lens"] = np.array([2, 0, 4], np.int32)
    feed["X"][2:, :2], feed["X"][1, 2, 0] = np.inf, np.nan
    got = session.run(None, feed)
    assert np.isnan(got[1][:, 2]).all() and np.isfinite(got[0][:, :, :2]).all()
    assert_agree(got, RAGGED.expected(feed))


def test_eight_threads_call_one_session():
    case = Case("LSTM", {}, ["P"], input_size=32, hidden_size=192)
    session = ours(case.model(), threads=2)
    feeds = [case.feed(3 + k, 1 + k % 5, seed=k) for k in range(8)]

    def check(feed):
        expected = case.expected(feed)
        for _ in range(25):
            assert_agree(session.run(None, feed), expected)
        assert_agree(ours(case.model()).run(None, feed), expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, feeds))


def test_a_session_starts_no_threads_of_its_own_and_imports_nothing_slow(tmp_path):
    case = Case(
        "LSTM", {}, ["P", "sequence_lens", "initial_h", "initial_c"], input_size=32, hidden_size=192
    )
    (path := tmp_path / "model.onnx").write_bytes(case.model().SerializeToString())
    ours(path)
    run_python(
        """
        import os, sys
        import numpy as np, onnxruntime, psutil
        from recurra.onnx import InferenceSession

        options, counts = onnxruntime.SessionOptions(), []
        options.intra_op_num_threads = 3
        for kind in onnxruntime.InferenceSession, InferenceSession:
            session = kind(sys.argv[1], options)
            session.run(None, {"X": np.ones((50, 16, 32), np.float32)})
            counts.append(psutil.Process().num_threads())
        assert session.explain()[0].taken and counts[1] <= counts[0], counts
        slow = ["onnx", "ml_dtypes", "llvmlite.binding"]
        assert not (found := set(slow) & set(sys.modules)), found
        if not hasattr(os, "fork"):
            sys.exit()
        if not (child := os.fork()):
            options.intra_op_num_threads = 1
            InferenceSession(sys.argv[1], options).run(None, {"X": np.ones((2, 1, 32), np.float32)})
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        """,
        str(path),
    )


@needs_linux
@pytest.mark.parametrize("count", [100, pytest.param(1000, marks=pytest.mark.slow)])
def test_making_and_dropping_sessions_leaks_nothing(count, tmp_path):
    """Each has 170 KB of weights. Nothing large may wait for the cycle collector, either."""
    case = Case(
        "LSTM", {}, ["P", "sequence_lens", "initial_h", "initial_c"], input_size=32, hidden_size=88
    )
    (path := tmp_path / "model.onnx").write_bytes(case.model().SerializeToString())
    run_python(
        """
        import gc, os, sys
        from pathlib import Path
        import numpy as np, onnxruntime
        from recurra.onnx import InferenceSession

        def use(count):
            for _ in range(count):
                options = onnxruntime.SessionOptions()
                options.intra_op_num_threads = 1
                InferenceSession(sys.argv[1], options).run(None, {"X": np.ones((2, 1, 32), "f")})
            files = len(os.listdir("/proc/self/fd"))
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            return files, len(gc.get_objects()), pages * os.sysconf("SC_PAGE_SIZE")

        before, after = use(100), use(int(sys.argv[2]))
        files, objects, memory = np.subtract(after, before)
        assert files == 0 and objects < 50 and memory < 2**20, (before, after)
        """,
        str(path),
        str(count),
    )


def test_ctrl_c_while_onnx_runtime_makes_the_session(monkeypatch):
    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return shapes(*arguments)

    shapes, handler = Replacement.output_shapes, signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(Replacement, "output_shapes", interrupted)
    with pytest.raises(KeyboardInterrupt):
        ours(RAGGED.model())
    assert signal.getsignal(signal.SIGINT) is handler


def test_if_onnx_runtime_refuses_our_nodes_it_runs_stock_with_a_warning(monkeypatch):
    monkeypatch.setattr(Replacement, "stand_in", lambda _: b"")
    with pytest.warns(RuntimeWarning, match="refused the model with Recurra's nodes"):
        session = InferenceSession(RAGGED.model().SerializeToString(), options())
    assert not session.explain()[0].taken
    assert_agree(session.run(None, RAGGED.feed()), RAGGED.expected(RAGGED.feed()))


def test_errors_in_the_model_are_onnx_runtimes_own(tmp_path):
    whole = RAGGED.model().SerializeToString()
    unknown = RAGGED.model()
    unknown.graph.node.add(op_type="Nonsense", input=["Y"], output=["Z"])
    for source in b"", b"junk", whole[:-900], unknown.SerializeToString(), tmp_path / "absent", 3:
        errors = []
        for kind in onnxruntime.InferenceSession, InferenceSession:
            with pytest.raises(Exception) as caught:
                kind(source, options())
            errors.append((caught.type, str(caught.value)))
        assert errors[0] == errors[1]


def test_a_model_with_no_recurrent_node_is_reported(caplog):
    text = '<ir_version: 8, opset_import: ["" : 14]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    model = onnx.parser.parse_model(text).SerializeToString()
    session = InferenceSession(model, options(), weight_dtype="int8")
    assert session.run(None, {"x": np.ones(1, np.float32)}) == [-1]
    (report,) = session.explain()
    assert str(report) == "Model 'every feed': left, as whole models have no int8 weights"
    assert caplog.messages == ["the model has no RNN, GRU or LSTM node, so it runs as stock"]


def test_another_provider_keeps_its_nodes(monkeypatch):
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    assert host.obstacle(options(), providers) is None  # it is asked for, but not installed
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    assert host.obstacle(options(), providers) == "the session uses CUDAExecutionProvider"


def test_an_old_onnx_runtime_would_look_for_external_data_in_the_wrong_folder(monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.20.1")
    assert host.obstacle(options(), []) is None
    assert "1.21 or later" in host.obstacle(options(), [], external_data=True)


@pytest.mark.parametrize(
    ("question", "answer", "reason"),
    [
        ("architecture", lambda: "ppc64le", "it needs 64-bit Linux"),
        ("loads_stubs", False, "cannot make a library of custom operators"),
    ],
)
def test_elsewhere_it_runs_stock_and_warns_once(question, answer, reason, monkeypatch):
    monkeypatch.setattr(host.system, question, answer)
    with pytest.warns(RuntimeWarning, match=reason) as warned:
        sessions = [InferenceSession(RAGGED.model().SerializeToString()) for _ in range(2)]
    assert len(warned) == 1 and reason in sessions[1].explain()[0].reason
    assert_agree(sessions[1].run(None, RAGGED.feed()), RAGGED.expected(RAGGED.feed()))
