"""Runs code in a fresh interpreter, for tests that change or endanger their process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path


def run_python(code, *arguments, **environment):
    """The finished process. The code can import this folder's modules."""
    path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *arguments],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)} | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done
