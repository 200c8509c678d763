"""Runs a page's code blocks in order, in the current folder.

Python blocks share a namespace, and a `print(...)  # text` must print that text. An `output` block
must be a part of what the last Python block printed. Shell blocks run with a `make`, a `pip` and a
`python examples/...` that only check their arguments, as those have tests of their own. So does
`recurra gpu-check`, which needs a GPU. C blocks are compiled.
"""

import contextlib
import io
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import page_givens

ROOT = Path(__file__).parents[2]
SHELL = f"""
make() {{ command make --dry-run -C '{ROOT}' "$@" > /dev/null; }}
pip() {{ true; }}
python() {{ if [[ $1 = examples/* ]]; then test -f '{ROOT}'/"$1"; else command python "$@"; fi; }}
recurra() {{
    case $1 in bench) set -- "$@" --seconds 0 ;; gpu-check) set -- "$@" --help ;; esac
    command recurra "$@"
}}
ln -sfn '{ROOT}/benchmarks' benchmarks
"""


def blocks(page):
    return re.findall(
        r"^ *```(\w*)\n(.*?)^ *```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
    )


def run_python(code, file, names):
    file.write_text(code, "utf-8")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(code, file, "exec"), names)
    lines = iter(printed.getvalue().splitlines())
    for promise in re.findall(r"print\(.*\)  # (.*)", code):
        assert promise in lines, f"{promise!r} is not in\n{printed.getvalue()}"
    return printed.getvalue()


def run_shell(code):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for listed in re.findall(r"pip install \S*\[(.*?)\]", code):
        assert set(listed.split(",")) <= set(extras)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    subprocess.run(["bash", "-ec", SHELL + code], env=os.environ | {"PATH": path}, check=True)


def run(page):
    names = vars(sys.modules["__main__"])
    names.update(page_givens.GIVENS.get(page.relative_to(ROOT).as_posix(), dict)())
    printed = ""
    for number, (language, code) in enumerate(blocks(page)):
        assert language in ("python", "output", "sh", "c", "json", "text"), repr(language)
        if language == "python":
            printed = run_python(code, Path(f"block{number}.py").absolute(), names)
        elif language == "output":
            assert code in printed, f"{code}is not in\n{printed}"
        elif language == "sh":
            run_shell(code)
        elif language == "json":
            json.loads(code)
        elif language == "c":
            command = ["gcc", "-Wall", "-Werror", "-Ibuild", "-fsyntax-only", "-xc", "-"]
            subprocess.run(command, input=code, text=True, check=True)
    print(number + 1, "blocks")
