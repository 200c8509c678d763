"""The list of tests that only Linux runs."""

from pathlib import Path

from platforms import LINUX_ONLY, reason_to_skip

NAMES = [name for names in LINUX_ONLY.values() for name in names]


def test_each_name_is_a_tests():
    for name in NAMES:
        file, _, function = name.partition("::")
        start = f"def {function}(" if function else "def test_"
        assert start in (Path(__file__).parent / file).read_text("utf-8"), name


def test_linux_skips_none():
    assert all(reason_to_skip(name, "darwin") for name in NAMES)
    assert not any(reason_to_skip(name, "linux") for name in NAMES)
