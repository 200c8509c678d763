"""The list of tests that some systems cannot run."""

from pathlib import Path

from platforms import UNRUNNABLE


def test_each_name_is_a_tests():
    for name in (name for _, _, names in UNRUNNABLE for name in names):
        file, _, function = name.partition("::")
        start = f"def {function}(" if function else "def test_"
        assert start in (Path(__file__).parent / file).read_text("utf-8"), name
