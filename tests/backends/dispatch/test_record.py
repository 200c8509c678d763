"""What "auto" does with CUDA tensors, given a record of results on hardware."""

import itertools
import json
from types import SimpleNamespace

import pytest

from recurra import Spec, cells
from recurra.backends.cuda import driver, hardware, source
from recurra.backends.dispatch import gpu, record, table
from recurra.backends.dispatch.request import Request, Tensors
from recurra.backends.interface import CannotRun
from recurra.stack import schedule


def race(hidden, batch, speedup, cell="LSTM"):
    return record.Race(cell, "float16", True, False, 1, 100, hidden, batch, speedup)


WINS = [race(hidden, batch, 2.0) for hidden, batch in itertools.product((64, 256), (1, 16, 64))]
RACES = [*WINS, race(512, 1, 1.5), race(512, 16, 0.8), race(64, 16, 30.0, record.OTHER_CELLS)]


@pytest.fixture(autouse=True)
def h100(monkeypatch, tmp_path):
    launcher = SimpleNamespace(hardware=hardware.H100, model=hardware.H100, software="driver 1")
    monkeypatch.setenv("RECURRA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(driver, "obstacle", lambda index=0: None)
    monkeypatch.setattr(driver, "driver", lambda index: launcher)
    gpu.program.cache_clear()
    yield launcher
    gpu.program.cache_clear()
    gpu._record_key.cache_clear()


@pytest.fixture
def adopt():
    return lambda races=RACES: record.write(gpu.record_path(0), "H100", {"float16": races})


def decide(cell=None, hidden=128, size=(100, 8), choice=("auto", "auto"), layers=1, **facts):
    spec = Spec(cell or cells.LSTM(), hidden, hidden, layers)
    tensors = Tensors(spec, **{"dtype": "float16", "gradients": True} | facts)
    return table.decide(Request(schedule.inference(spec), *choice, size, "cuda", 0, tensors))


@pytest.mark.parametrize("what", ["model", "share of the GPU", "driver", "kernels"])
def test_a_record_holds_only_for_what_was_checked(what, adopt, h100, monkeypatch):
    adopt()
    assert decide().backend == "cuda"
    if what == "kernels":
        text = source.handwritten
        monkeypatch.setattr(source, "handwritten", lambda name: text(name) + " " * (name == "team"))
        gpu._record_key.cache_clear()
    elif what == "driver":
        h100.software = "driver 2"
    else:
        change = {"name": "H200"} if what == "model" else {"multiprocessors": 60}
        h100.model = h100.model._replace(**change)
    assert decide().backend == "vendor"


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "",
        lambda text: "[" * 100_000,
        lambda text: '{"passed": []}',
        lambda text: text.replace('"hidden": 64', '"hidden": "64"'),
        lambda text: text.replace("2.0", "NaN"),
        lambda text: text.replace('"steps"', '"length"'),
    ],
)
def test_a_damaged_record_counts_as_none(damage, adopt, caplog):
    adopt()
    (path := gpu.record_path(0)).write_text(damage(path.read_text()))
    assert decide().backend == "vendor" and f"cannot read {path}" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_record_that_an_editor_saved(encoding, adopt):
    adopt()
    text = json.dumps(json.loads((path := gpu.record_path(0)).read_text()), indent=2)
    path.write_text(text, encoding, newline="\r\n")
    assert decide().backend == "cuda"


def test_without_a_record_auto_asks_nothing_that_needs_a_context(h100):
    del h100.hardware
    assert decide().backend == "vendor"


def test_where_the_extra_is_missing_the_command_is_named_too(monkeypatch):
    monkeypatch.setattr(driver, "obstacle", lambda index=0: "it needs the extra")
    reason = decide(cells.LayerNormLSTM()).reason
    assert "it needs the extra" in reason and "`recurra gpu-check`" in reason


def test_with_no_record_our_kernels_run_only_when_forced():
    stock, own = decide(), decide(cells.LayerNormLSTM())
    assert (stock.backend, stock.slow, own.backend, own.slow) == ("vendor", 0, "torch_ops", 1)
    assert (
        "in float16 on this GPU: run `recurra gpu-check` (backend='cuda' forces them)" in own.reason
    )
    assert decide(choice=("cuda", "auto")).backend == "cuda"
    with pytest.raises(CannotRun, match=r"cuda: Recurra's .* have not passed"):
        decide(choice=("auto", "persistent_static"))


@pytest.mark.parametrize(
    "call", [{}, {"hidden": 256, "size": (500, 64)}, {"hidden": 512, "size": (100, 1)}]
)
def test_a_win_at_each_measured_size_around_the_call(call, adopt):
    adopt()
    assert decide(**call).backend == "cuda"


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ({"hidden": 384}, "ran at 0.80 times"),
        ({"hidden": 512, "size": (100, 32)}, "not been timed"),
        ({"hidden": 32}, "not been timed"),
        ({"size": (100, 65)}, "not been timed"),
        ({"size": (10, 8)}, "not been timed"),
        ({"size": None, "eager": False, "compiling": True}, "not been timed"),
        ({"cell": cells.GRU()}, "not been timed"),
        ({"layers": 3}, "not been timed"),
        ({"gradients": False}, "not been timed"),
        ({"arguments": ("packed",)}, "not been timed"),
        ({"dtype": "bfloat16"}, "not passed in bfloat16"),
        ({"dtype": "float32", "tf32": True}, "not passed in tf32"),
        ({"dtype": "float64"}, "do not take float64"),
        ({"watcher": "onnx"}, "exported to ONNX"),
        ({"watcher": "trace"}, "being traced"),
    ],
)
def test_anything_less_is_left_to_the_vendor(call, reason, adopt):
    adopt()
    decision = decide(**call)
    assert decision.backend == "vendor" and reason in decision.reason


@pytest.mark.parametrize("call", [{"cell": cells.LayerNormLSTM()}, {"arguments": ("reset",)}])
def test_where_the_vendor_has_nothing_the_rival_is_a_loop(call, adopt):
    adopt()
    assert decide(**call).backend == "cuda"
    adopt(races=WINS)
    assert decide(**call).backend == "torch_ops"
