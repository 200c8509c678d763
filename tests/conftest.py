import collections
import os
import signal
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its idle workers spin, and starve other tests

from platforms import reason_to_skip  # it imports NumPy, which reads the setting above


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory):
    """Keeps compiled code out of the user's own cache. The workers of one run share the folder."""
    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base = base.parent
    os.environ.setdefault("RECURRA_CACHE_DIR", str(base / "compiled"))


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def keras(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(os.environ, "KERAS_BACKEND", "torch")
        patch.setitem(os.environ, "KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        import keras
    return keras


def _skip_if_listed(path, suffix=""):
    name = Path(os.path.relpath(path, Path(__file__).parent)).as_posix() + suffix
    if reason := reason_to_skip(name):
        pytest.skip(reason, allow_module_level=True)


class _Module(pytest.Module):
    """A file is skipped before it is imported, as what it imports may be missing."""

    def collect(self):
        _skip_if_listed(self.path)
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


def pytest_runtest_setup(item):
    _skip_if_listed(item.path, f"::{item.originalname}")


def pytest_configure():
    """A shell starts a background job with Ctrl-C ignored, and several tests send it."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        type=int,
        metavar="N",
        help="run at most N cases of each test function, evenly spread: for slow emulators",
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if not (most := config.getoption("--sample")):
        return
    functions = collections.defaultdict(list)
    for item in items:
        functions[item.path, item.originalname].append(item)
    kept = {
        cases[(2 * k + 1) * len(cases) // (2 * most)]
        for cases in functions.values()
        for k in range(most)
    }
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
