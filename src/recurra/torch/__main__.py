"""`python -m recurra.torch script.py ARGS`: runs a script, unedited, under `enable()`."""

import argparse
import atexit
import logging
import os
import runpy
import sys

from recurra.torch import dispatcher, enable


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m recurra.torch",
        description="Runs a Python program with every stock RNN, LSTM and GRU on Recurra.",
    )
    parser.add_argument("-m", action="store_true", help="the program is a module, not a script")
    parser.add_argument("-v", action="store_true", help="say what Recurra takes, and what not")
    parser.add_argument("program", nargs=argparse.PARSER, help="the program, and its arguments")
    options = parser.parse_args()
    sys.argv[:] = sys.argv[sys.argv.index(options.program[0], 1) :]
    program = sys.argv[0]
    if not options.m and not os.path.exists(program):
        parser.error(f"there is no file {program!r}")
    if options.v:
        _show_log()
    enable()
    try:
        _run(program, options.m)
    except SystemExit as end:
        if end.code is None:  # as from `sys.exit(main())`, and not from `--help`
            atexit.register(_warn_if_unused)
        raise
    atexit.register(_warn_if_unused)  # by then the program's threads have ended too


def _show_log() -> None:
    logger, handler = logging.getLogger("recurra"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("recurra: %(message)s"))
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def _warn_if_unused() -> None:
    if not dispatcher.reached:
        print(
            "python -m recurra.torch had no effect in this process: it called no stock RNN, LSTM "
            "or GRU on the CPU. For a loop over a Cell module or your own step, use "
            "recurra.torch.scan; for Mamba and its kin, recurra.torch.accelerate. A spawned "
            "process must call recurra.torch.enable() itself.",
            file=sys.stderr,
        )


def _run(program: str, is_module: bool) -> None:
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not sys.flags.safe_path:  # as for any script, its folder takes the working one's place
            sys.path[0] = os.path.dirname(os.path.realpath(program))
        runpy.run_path(os.path.abspath(program), run_name="__main__")  # as `__file__` always is


if __name__ == "__main__":
    main()
