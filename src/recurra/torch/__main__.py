"""`python -m recurra.torch script.py ARGS`: runs a script, unedited, under `enable()`."""

import argparse
import os
import runpy
import sys

from recurra.torch import enable


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m recurra.torch",
        description="Runs a Python program with every stock RNN, LSTM and GRU on Recurra.",
    )
    parser.add_argument("-m", action="store_true", help="the program is a module, not a script")
    parser.add_argument("program", nargs=argparse.PARSER, help="the program, and its arguments")
    options = parser.parse_args()
    sys.argv[:] = sys.argv[1 + options.m :]
    program = sys.argv[0]
    if not options.m and not os.path.exists(program):
        parser.error(f"there is no file {program!r}")
    enable()
    if options.m:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:  # as for any script, its folder takes the working one's place
            sys.path[0] = os.path.dirname(os.path.realpath(program))
        runpy.run_path(os.path.abspath(program), run_name="__main__")  # as `__file__` always is


if __name__ == "__main__":
    main()
