"""Installs Recurra beside the oldest or the newest releases that it allows, and runs smoke.py.

python3.11 tests/support/versions.py oldest build/oldest [options for pytest]
"""

import json
import platform
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TESTS = ["tests/support/smoke.py", "tests/jit/test_cross_compile.py", "-m", "not slow"]


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = project["optional-dependencies"]
    return [*project["dependencies"], *extras["torch"], *extras["onnx"], "numba"]


def package(requirement):
    return re.match(r"[\w-]+", requirement)[0].replace("_", "-").lower()


def main(age, folder, *options):
    operator = {"oldest": "==", "newest": ">="}[age]
    wanted = [requirement.replace(">=", operator) for requirement in requirements()]
    venv.create(folder, with_pip=True, symlinks=True)
    python = [Path(folder).absolute() / "bin" / "python", "-m"]
    install = [*python, "pip", "install", "--quiet", "--no-compile", "--upgrade"]
    subprocess.run([*install, ROOT, "pytest", *wanted], check=True)

    print("Python", platform.python_version())
    for one in json.loads(subprocess.check_output([*python, "pip", "list", "--format=json"])):
        if package(one["name"]) in map(package, wanted):
            print(one["name"], one["version"], flush=True)
    return subprocess.call([*python, "pytest", *TESTS, *options], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
