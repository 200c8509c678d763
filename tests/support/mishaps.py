"""Cases for gpu-check's workers, which must be importable in a fresh process."""

import os
import time

from recurra.cli.gpu_check.results import verdict


def holds(machine):
    return verdict(True)


def raises(machine):
    raise ValueError("a | b\nc")


def dies(machine):
    os._exit(3)


def hangs(machine):
    time.sleep(1000)
