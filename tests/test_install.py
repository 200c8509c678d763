"""Installed outside the checkout, Recurra runs with no compiler on PATH and without PyTorch."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
USE = """
import importlib.util, sys
import numpy as np
import recurra

assert recurra.__file__.startswith(sys.prefix) and not importlib.util.find_spec("torch")
weights = {"weight_ih": np.eye(3), "weight_hh": np.eye(3) / 2}
net = recurra.from_state_dict(weights, cell=recurra.cells.RNN("relu"), dtype="float32")
print(net(np.ones((3, 3), np.float32))[0][:, 0].tolist())
"""


def output(*command, **options):
    return subprocess.check_output(command, text=True, timeout=600, **options)


def built_wheel(folder):
    output(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # by way of the sdist
    (wheel,) = folder.glob("recurra-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if name.startswith("recurra/")}
    assert "recurra/py.typed" in held
    files = (p for p in ROOT.glob("src/recurra/**/*") if p.is_file() and p.suffix != ".pyc")
    assert held == {path.relative_to(ROOT / "src").as_posix() for path in files}  # .cu files too
    return wheel


def git_url(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_install(source, tmp_path):
    output(sys.executable, "-m", "venv", "--without-pip", tmp_path / "env")
    scripts = tmp_path / "env" / "bin"
    pip = sys.executable, "-m", "pip", "--python", scripts / "python"
    output(*pip, "install", "--no-compile", source(tmp_path))
    bare = {"cwd": tmp_path, "env": {"PATH": str(scripts), "HOME": str(tmp_path)}}

    assert output("python", "-W", "error", "-c", USE, **bare) == "[1.0, 1.5, 1.75]\n"
    info = json.loads(output("recurra", "info", "--json", **bare))
    assert info["backends"]["cpu"] == "ready"
    assert info["peers"] == {}
    assert info["cache"]["files"] > 0
    refusal = subprocess.run(["recurra", "gpu-check"], capture_output=True, text=True, **bare)
    assert refusal.stderr.startswith("error: gpu-check needs PyTorch")
    bench = json.loads(output("recurra", "bench", "--task", "train", "--json", **bare))
    assert list(bench["suites"][0]["results"][0]["seconds"]) == ["recurra"]
