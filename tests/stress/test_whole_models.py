"""A short run of each trial of `model_stress.py`."""

import json

import pytest

from processes import run_python


@pytest.mark.slow
@pytest.mark.parametrize(("trial", "cases"), [("graphs", 30), ("damaged", 150)])
def test_whole_models(trial, cases):
    code, flags = "import model_stress; model_stress.main()", ("--cases", str(cases))
    counts = json.loads(run_python(code, trial, *flags).stdout)
    assert counts["faults"] == 0 and counts["agreed"] > cases / 10
