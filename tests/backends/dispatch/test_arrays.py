"""The table as the NumPy API meets it."""

import numpy as np
import pytest

import oracles
import recurra
from nets import random_weights
from processes import run_python
from recurra.backends import dispatch
from recurra.backends.cpu import hardware
from recurra.backends.interface import CannotRun

SPEC = recurra.Spec(recurra.cells.GRU(), 6, 6, dtype="float64")
WEIGHTS = random_weights(SPEC)
X = np.random.default_rng(0).normal(size=(5, 3, 6))


@pytest.mark.parametrize(
    ("backend", "algorithm"),
    [
        ("cpu", "standard"),
        ("cpu", "persistent_static"),
        ("cpu", "persistent_dynamic"),
        ("reference", "standard"),
    ],
)
def test_what_is_forced_runs_and_is_explained(backend, algorithm):
    net = recurra.Net(SPEC, WEIGHTS, backend=backend, algorithm=algorithm)
    np.testing.assert_allclose(net(X)[0], oracles.run(SPEC, WEIGHTS, X)[0], atol=1e-12)
    explanation = net.explain(X)
    assert (explanation.backend, explanation.algorithm) == (backend, algorithm)
    assert explanation.backend_reason == "it was asked for"


def test_the_explanation_accounts_for_every_back_end():
    explanation = recurra.Net(SPEC, WEIGHTS).explain(X)
    assert {explanation.backend, *explanation.others} == set(dispatch.BACKENDS)
    lines = str(explanation).splitlines()
    assert lines[0] == "back end cpu: the data is on the CPU"
    assert lines[1].startswith("algorithm standard: ")
    assert "not vendor: it runs only PyTorch tensors" in lines
    assert "not reference: cpu comes first" in lines


@pytest.mark.parametrize(
    ("backend", "algorithm", "message"),
    [
        ("vendor", "auto", "only PyTorch tensors"),
        ("torch_ops", "auto", "only PyTorch tensors"),
        ("cuda", "auto", "the cuda back end cannot run this"),
        ("reference", "persistent_static", "'persistent_static' cannot be forced on it"),
    ],
)
def test_a_forced_choice_that_cannot_run_is_an_error(backend, algorithm, message):
    with pytest.raises(CannotRun, match=message):
        recurra.Net(SPEC, WEIGHTS, backend=backend, algorithm=algorithm)


@pytest.mark.parametrize("name", ["backend", "algorithm"])
@pytest.mark.parametrize("value", ["fast", None, ["cpu"]])
def test_unknown_names(name, value):
    with pytest.raises(ValueError, match=f"{name} must be one of 'auto'"):
        recurra.Net(SPEC, WEIGHTS, **{name: value})


def test_a_machine_that_the_cpu_back_end_cannot_serve(monkeypatch):
    monkeypatch.setattr(hardware.host_system, "architecture", lambda: "ppc64le")
    spec = recurra.Spec(recurra.cells.IndRNN(), 31, 2)  # no other test has asked about it
    weights = random_weights(spec)
    with pytest.warns(RuntimeWarning, match="runs on NumPy, slowly.*needs 64-bit"):
        net = recurra.Net(spec, weights)
    assert net.explain(np.ones((1, 1, 31), np.float32)).backend == "reference"
    with pytest.raises(CannotRun, match="needs 64-bit"):
        recurra.Net(spec, weights, backend="cpu")
    with pytest.raises(CannotRun, match="no back end can run this"):
        recurra.Net(spec, weights, algorithm="persistent_static")


def test_without_the_cuda_extra_asking_for_it_is_an_error_and_all_else_works():
    run_python(
        """
import sys
sys.modules["cuda"] = None
import numpy as np, pytest, recurra
spec = recurra.Spec(recurra.cells.MinGRU(), 1, 1, bias="none")
weights, x = {"weight_ih_l0": np.ones((2, 1), np.float32)}, np.ones((1, 1, 1), np.float32)
net = recurra.Net(spec, weights, backend="reference")
assert np.allclose(net(x)[0], 1 / (1 + np.exp(-1))) and net.explain(x)
assert not {"recurra.backends.cuda", "torch"} & set(sys.modules)
with pytest.raises(RuntimeError, match="extra"):
    recurra.Net(spec, weights, backend="cuda")
"""
    )
