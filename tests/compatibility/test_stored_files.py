"""What users stored with each release opens, and gives the results that it gave then.

See write_fixtures.py. A failure here is mended in the source, never by writing the files again.
"""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import recurra
import recurra.torch
import stored_cells
import stored_models

HERE = Path(__file__).parent


def files(suffix):
    paths = sorted(HERE.glob(f"*/*.{suffix}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.stem}")


def pickles():
    return [
        pytest.param(path.with_name(name), data, id=f"{path.parent.name}/{name}")
        for path in sorted(HERE.glob("*/pickles.pickle"))
        for name, data in pickle.loads(path.read_bytes()).items()
    ]


def assert_as_then(got, path):
    expected = pickle.loads(path.with_name("expected.pickle").read_bytes())[path.name]
    if isinstance(expected, str):
        assert got == expected
        return
    for array, then in zip(got, expected, strict=True):
        np.testing.assert_allclose(array, then, rtol=1e-5, atol=1e-5, strict=True)


@files("safetensors")
def test_saved_nets(path):
    assert_as_then(stored_cells.results(recurra.load(path)), path)


@pytest.mark.parametrize(("path", "data"), pickles())
def test_pickled_objects_load_and_can_be_pickled_again(path, data):
    assert_as_then(stored_cells.results(pickle.loads(data)), path)
    assert_as_then(stored_cells.results(pickle.loads(pickle.dumps(pickle.loads(data)))), path)


@files("pt")
def test_saved_modules(path):
    module = torch.load(path, weights_only=False)
    assert_as_then(stored_models.results(module), path)
    x = stored_models.X[0] if isinstance(module, torch.nn.RNNCellBase) else stored_models.X
    assert recurra.torch.explain(module, x), "it is no longer accelerated"


@files("pt2")
def test_exported_programs_run_and_train(path):
    program = torch.export.load(path)
    assert "recurra" in str(program.graph)
    assert_as_then(stored_models.results(program.module()), path)


@files("torchscript")
def test_traced_modules_run_and_train(path):
    module = torch.jit.load(path)
    assert "recurra::" in str(module.inlined_graph)
    assert_as_then(stored_models.results(module), path)
