"""A pytest plugin that has Recurra take Linux for macOS: `pytest -p as_macos`.

The kernels are then Mach-O objects for Apple's calling convention and cache lines, which LLVM loads
on any system. Child processes are not affected.
"""

import sys
from unittest import mock

import numpy  # noqa: F401  (it must see the real system)

from sysctl_tables import APPLE_M2, reader

with mock.patch.object(sys, "platform", "darwin"):
    from recurra.base.system import system

system.__init__(
    reader(APPLE_M2 | {f"hw.perflevel0.{kind}cpu": 2 for kind in ("logical", "physical")})
)
