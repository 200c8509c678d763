"""The `recurra` command. `bench` is timed in a child process, as it narrows its own affinity."""

import json

import pytest
from typer.testing import CliRunner

import recurra
from processes import run_python
from recurra.cli import app
from recurra.cli.benchmark.contenders import PEERS, plain, runtimes
from recurra.cli.benchmark.measure import OURS, PLAIN, Measurement, measure
from recurra.cli.benchmark.report import Report
from recurra.cli.benchmark.workloads import GRU, LAYERNORM_LSTM, LSTM, RNN, SUITES, Task, Workload

SMALL = Workload("small", LSTM, 11, 11, 4, 3)
WITHOUT_PEERS = """
    import sys
    sys.modules.update(dict.fromkeys(["torch", "jax", "onnx", "onnxruntime", "openvino", "tract"]))
    from recurra.cli import app
    app()
"""


def test_info(monkeypatch, tmp_path):
    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path))
    (tmp_path / "entry").write_bytes(bytes(1500))
    facts = json.loads(CliRunner().invoke(app, ["info", "--json"]).output)
    assert facts["cache"] == {"directory": str(tmp_path), "files": 1, "bytes": 1500}
    assert facts["backends"]["cpu"] == facts["backends"]["reference"] == "ready"
    assert facts["threads"] == recurra.get_num_threads()
    assert "pytorch" in facts["peers"]
    text = CliRunner().invoke(app, ["info"], env={"COLUMNS": "300"}).output
    assert all(fact in text for fact in (facts["cpu"], facts["isa"], str(tmp_path), "1.5 kB"))


@pytest.mark.parametrize("task", ["infer", "stream", "train"])
def test_bench_needs_no_peer(task):
    flags = f"bench --task {task} --hidden-size 11 --batch 3 --seconds 0 --json"
    report = json.loads(run_python(WITHOUT_PEERS, *flags.split()).stdout)
    (result,) = report["suites"][0]["results"]
    assert report["machine"]["threads"] == 1
    assert list(result["seconds"]) == [OURS]
    assert result["ratio"] is None
    assert 0 < result["errors"][OURS] < 2e-6
    products = {"infer": 100, "stream": 1, "train": 300}[task]
    assert result["operations"] == products * 3 * 2 * (44 * 22)


def test_bench_prints_a_table_for_a_suite():
    done = run_python(WITHOUT_PEERS, "bench", "stream", "--seconds", "0", COLUMNS="120")
    assert all(workload.shape in done.stdout for workload in SUITES["stream"])
    assert "of peak" in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("fast", "a suite must be one of 'stream', "),
        ("stream drop-in", "the drop-in task needs PyTorch"),
        ("--peers jax", "the peer jax needs jax installed"),
        ("--peers keras", "a peer must be one of 'pytorch', "),
        ("--task stream --bidirectional", "a stream takes one step a call, in one direction"),
        ("--threads 100000", "--threads is 100000, but this process may use"),
        ("--steps 1000000000 --batch 1000000", "GiB, but this machine has"),
    ],
)
def test_bench_refusals(flags, message, monkeypatch):
    monkeypatch.setattr("recurra.cli.benchmark.contenders.find_spec", lambda name: None)
    monkeypatch.setattr("recurra.base.system.system.confine", lambda cores: None)
    monkeypatch.setattr("recurra.base.threads.current", None)
    done = CliRunner().invoke(app, ["bench", *flags.split()], catch_exceptions=False)
    assert done.exit_code == 1
    assert message in done.stderr


def test_a_suite_takes_no_shape():
    done = CliRunner().invoke(app, ["bench", "stream", "--batch", "2"])
    assert done.exit_code == 2
    assert "either suites" in done.output


@pytest.mark.parametrize(
    "peers",
    [
        ["pytorch", "onnxruntime"],
        pytest.param(["openvino", "tract", "jax"], marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
@pytest.mark.parametrize(
    "workload",
    [
        Workload("", RNN, 11, 11, 4, 3, bidirectional=True),
        Workload("", GRU, 11, 11, 4, 3, layers=2, bidirectional=True, ragged=True),
        Workload("", LSTM, 11, 11, 1, 3, layers=2, task=Task.STREAM),
        Workload("", LAYERNORM_LSTM, 11, 11, 1, 3, task=Task.STREAM),
        Workload("", GRU, 11, 11, 4, 3, ragged=True, task=Task.TRAIN),
        Workload("", LAYERNORM_LSTM, 11, 11, 4, 3, 1, True, ragged=True, task=Task.TRAIN),
        Workload("", LSTM, 11, 11, 4, 3, task=Task.DROP_IN),
        Workload("", GRU, 11, 11, 4, 3, task=Task.WHOLE_STEP),
    ],
    ids=lambda workload: f"{workload.task} {workload.shape}",
)
def test_every_contender_does_the_same_work(workload, peers):
    result = measure(workload, peers, threads=1, seconds=0)
    entrants = [name for name in peers if PEERS[name].takes(workload)]
    assert result.left_out == {}
    assert list(result.seconds) == [OURS, *[PLAIN] * (not workload.stock), *entrants]
    assert max(result.errors.values()) < 2e-5


@pytest.mark.parametrize("wrong", [0.5, float("nan")])
def test_a_wrong_result_is_never_timed(wrong, monkeypatch):
    monkeypatch.setattr(runtimes, "with_onnxruntime", lambda job: lambda: [job.dy * wrong])
    result = measure(SMALL, ["onnxruntime"], threads=1, seconds=0)
    assert list(result.seconds) == [OURS]
    assert "onnxruntime is wrong" in result.left_out["onnxruntime"]
    monkeypatch.setattr(plain, "native", runtimes.with_onnxruntime)
    with pytest.raises(RuntimeError, match="recurra is wrong"):
        measure(SMALL, [], threads=1, seconds=0)


def test_ratios_are_over_the_fastest_peer():
    results = [
        Measurement(
            SMALL, 100, {OURS: 2.0, PLAIN: 1.0, "jax": 4.0, "pytorch": 9.0}, peak=200, rate=50
        ),
        Measurement(SMALL, None, {OURS: 1.0, "jax": 10.0, "pytorch": 8.0}),
    ]
    report = Report("suite", results).as_json()
    assert report["geometric_mean"] == pytest.approx(4)
    rows = [(r["fastest_peer"], r["ratio"], r["share_of_peak"]) for r in report["results"]]
    assert rows == [("jax", 2, 0.25), ("pytorch", 8, None)]
