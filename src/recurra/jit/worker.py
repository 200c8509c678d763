"""The thread on which LLVM works.

LLVM needs more stack than a caller's thread may have, and would be deaf to Ctrl-C on the main one.
"""

import atexit
import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import ParamSpec, TypeVar

from recurra.base.threads import fork_safe_lock, stack_size

_STACK_BYTES = 16 << 20
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_lock = fork_safe_lock()  # held while LLVM is imported or at work
_exiting = False


def on_compiler_thread(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes `function` run on a thread of its own. Ctrl-C ends the wait, but not the work."""

    @functools.wraps(function)
    def waiting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if _exiting:
            with _lock:
                return function(*args, **kwargs)
        future: Future[Result] = Future()

        def work() -> None:
            try:
                with _lock:
                    future.set_result(function(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        try:
            with stack_size(_STACK_BYTES):
                threading.Thread(target=work, name="recurra-compiler", daemon=True).start()
        except RuntimeError:  # the system has no thread to spare, or Python is shutting down
            work()
        return future.result()

    return waiting


class _ExitGuard:
    """Waits for a compile that is under way at exit, and lets no other thread start one.

    LLVM's globals are destroyed at exit, which would crash it. But any exit handler may itself wait
    for a thread that needs a compile. So the lock is taken when `atexit` lets go of this object,
    which it does after the last handler has run.
    """

    armed = False

    def arm(self) -> None:
        """A script that Ctrl-C has ended dies by the signal, and nothing is destroyed."""
        interrupted = type(getattr(sys, "last_value", None)) is KeyboardInterrupt
        self.armed = not interrupted or hasattr(sys, "ps1")

    def __del__(self) -> None:
        global _exiting
        if self.armed:
            _exiting = True
            _lock.acquire()


atexit.register(_ExitGuard().arm)
