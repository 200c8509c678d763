"""Every line of public_names.txt is a promise: one may be added, but none changed or removed."""

import importlib
from pathlib import Path

import pytest

import public_names
import recurra
from platforms import needs_posix
from processes import run_python


def test_the_public_names_are_those_listed():
    listed = Path(__file__).with_name("public_names.txt").read_text("utf-8")
    assert public_names.listing().splitlines() == listed.splitlines()


@pytest.mark.parametrize("name", public_names.MODULES)
def test_a_star_import_gives_exactly_the_listed_names(name):
    names = {}
    exec(f"from {name} import *", names)
    assert sorted(names.keys() - {"__builtins__"}) == sorted(importlib.import_module(name).__all__)


@needs_posix
def test_each_name_works_as_the_first_that_is_used():
    run_python(
        """
        import os, recurra
        for name in recurra.__all__:
            if not os.fork():
                os._exit(getattr(recurra, name).__name__.rpartition(".")[2] != name)
            assert os.wait()[1] == 0, name
        """
    )


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="'recurra' has no attribute 'LSTM'"):
        _ = recurra.LSTM
    assert set(recurra.__all__) < set(dir(recurra))


def test_an_adapter_says_that_it_needs_an_import():
    run_python(
        """
        import pytest, recurra
        with pytest.raises(AttributeError, match="import recurra.torch first"):
            recurra.torch
        """
    )
