"""All that asks the operating system. `portable.System` lists the questions; `system` answers."""

import os
import sys

from recurra.base.system.portable import System

system: System
if sys.platform == "linux":
    from recurra.base.system.linux import Linux

    system = Linux()
elif sys.platform == "darwin":
    from recurra.base.system.macos import MacOS

    system = MacOS()
elif sys.platform == "win32":
    from recurra.base.system.windows import Windows

    system = Windows()
elif hasattr(os, "fork"):
    from recurra.base.system.posix import Posix

    system = Posix()
else:
    system = System()

__all__ = ["system"]
