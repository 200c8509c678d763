"""What "auto" does with CUDA tensors, given a record of results on hardware."""

import itertools
import json
from types import SimpleNamespace

import pytest

from recurra import Spec, cells
from recurra.backends.cuda import driver, hardware
from recurra.backends.cuda.plan import METHODS
from recurra.backends.dispatch import gpu, record, table
from recurra.backends.dispatch.request import Request, Tensors
from recurra.backends.interface import CannotRun
from recurra.stack import schedule


def race(hidden, batch, speedup, cell="LSTM"):
    return record.Race(cell, "float16", True, False, 1, 100, hidden, batch, speedup)._asdict()


WINS = [race(hidden, batch, 2.0) for hidden, batch in itertools.product((64, 256), (1, 16, 64))]
RACES = [*WINS, race(512, 1, 1.5), race(512, 16, 0.8), race(64, 16, 30.0, record.OTHER_CELLS)]


@pytest.fixture(autouse=True)
def h100(monkeypatch):
    monkeypatch.setattr(driver, "obstacle", lambda index=0: None)
    monkeypatch.setattr(driver, "driver", lambda index: SimpleNamespace(hardware=hardware.H100))
    gpu.program.cache_clear()
    yield
    gpu.program.cache_clear()


@pytest.fixture
def adopt(monkeypatch):
    def adopt(name="H100", passed=METHODS, races=RACES):
        entry = {name: {"passed": {"float16": passed}, "races": races}}
        monkeypatch.setattr(record, "adopted", lambda: entry)

    return adopt


def decide(cell=None, hidden=128, size=(100, 8), choice=("auto", "auto"), layers=1, **facts):
    spec = Spec(cell or cells.LSTM(), hidden, hidden, layers)
    tensors = Tensors(spec, **{"dtype": "float16", "gradients": True} | facts)
    return table.decide(Request(schedule.inference(spec), *choice, size, "cuda", 0, tensors))


def test_the_shipped_record_is_well_formed():
    document = json.loads(record.PATH.read_text())
    assert list(document) == ["gpus"]
    for entry in document["gpus"].values():
        assert {kernel for each in entry["passed"].values() for kernel in each} <= set(METHODS)
        assert all(record.Race(**fields).speedup > 0 for fields in entry["races"])


def test_with_no_record_our_kernels_run_only_when_forced(adopt):
    adopt(name="another GPU")
    stock, own = decide(), decide(cells.LayerNormLSTM())
    assert (stock.backend, stock.slow, own.backend, own.slow) == ("vendor", 0, "torch_ops", 1)
    assert "have not passed on a H100 in float16 (backend='cuda' forces them)" in own.reason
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
        ({"dtype": "bfloat16"}, "not passed on a H100 in bfloat16"),
        ({"dtype": "float32", "tf32": True}, "not passed on a H100 in tf32"),
        ({"dtype": "float64"}, "do not take float64"),
        ({"watcher": "onnx"}, "exported to ONNX"),
        ({"watcher": "trace"}, "being traced"),
    ],
)
def test_anything_less_is_left_to_the_vendor(call, reason, adopt):
    adopt()
    decision = decide(**call)
    assert decision.backend == "vendor" and reason in decision.reason


def test_speed_does_not_count_for_kernels_that_have_not_passed(adopt):
    adopt(passed=["stepwise"])
    assert decide().backend == "vendor"
    assert decide(choice=("auto", "standard")).backend == "cuda"


@pytest.mark.parametrize("call", [{"cell": cells.LayerNormLSTM()}, {"arguments": ("reset",)}])
def test_where_the_vendor_has_nothing_the_rival_is_a_loop(call, adopt):
    adopt()
    assert decide(**call).backend == "cuda"
    adopt(races=WINS)
    assert decide(**call).backend == "torch_ops"
