"""The process's one native runtime: the function that runs calls, and the pool of threads."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from recurra.backends.cpu import abi, hardware
from recurra.backends.cpu.runtime import python_entry, thread_pool
from recurra.base import memory
from recurra.base.limits import MAX_THREADS
from recurra.base.system import system
from recurra.base.system.portable import address_of
from recurra.base.threads import stack_size
from recurra.jit.library import JitLibrary

_NAME, _FASTCALL = b"run", 0x80  # METH_FASTCALL
_STACK_BYTES = 1 << 20  # of a worker


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def python_function(address: int, own: object) -> Callable[..., Any]:
    """Generated code as a function. It gets `own`, the arguments' addresses and their number."""
    pointer, item = ctypes.c_void_p, ctypes.py_object
    new_function = _python("PyCFunction_NewEx", item, pointer, item, item)
    # The function holds this as its module. The collector could empty a Structure ahead of it.
    method = bytes(_MethodDefinition(_NAME, address, _FASTCALL))
    return cast(Callable[..., Any], new_function(method, own, method))


class Runtime:
    """The loaded driver and its workers: native threads that use only CPython's portable locks."""

    workers: dict[int, object]  # those that have been claimed for starting, by index
    _threads: int

    def __init__(self) -> None:
        target, api = hardware.host().target, ctypes.pythonapi
        identity = "runtime", object.__basicsize__
        generate = functools.partial(python_entry.generate, target)
        self._library = JitLibrary("the runtime", identity, target, generate, python_entry.ENTRIES)
        lines = memory.aligned("the pool", (MAX_THREADS + 1) * abi.LINE)
        self._pool = lines.view(np.uint64).reshape(-1, thread_pool.WORDS)
        self._forget_workers()
        host = abi.Host.encode(
            relax=system.routine("sched_yield"),
            acquire_lock=address_of(api.PyThread_acquire_lock),
            release_lock=address_of(api.PyThread_release_lock),
            save_thread=address_of(api.PyEval_SaveThread),
            restore_thread=address_of(api.PyEval_RestoreThread),
            bytes_data=address_of(api.PyBytes_AsString),
            integer_value=address_of(api.PyLong_AsVoidPtr),
            retain=address_of(api.Py_IncRef),
            allocate=address_of(api.PyMem_RawMalloc),
            free=address_of(api.PyMem_RawFree),
            no_memory=address_of(api.PyErr_NoMemory),
            integer_type=id(int),
            none=id(None),
            pool=self._pool.ctypes.data,
        )
        self._host = np.frombuffer(host, np.uint64)
        self.host_address, self.job_address = self._host.ctypes.data, self._library.addresses["job"]
        self.run = python_function(self._library.addresses["run"], self._host)
        _python("Py_IncRef", None, ctypes.py_object)(self)  # workers run this code to the very end
        system.at_fork(after_in_child=self._forget_workers)

    def ensure_threads(self, count: int) -> None:
        """If the system refuses a thread, those that exist do its share.

        It takes no lock, as a signal handler may call it again: each worker is claimed atomically.
        """
        if count <= self._threads:
            return
        for index in range(1, count):
            claim = object()
            if self.workers.setdefault(index, claim) is claim and not self._start(index):
                del self.workers[index]
                return
        self._threads = count

    def _start(self, index: int) -> bool:
        pointer, record = ctypes.c_void_p, self._pool[index]
        lock = _python("PyThread_allocate_lock", pointer)()
        _python("PyThread_acquire_lock", ctypes.c_int, pointer, ctypes.c_int)(lock, 0)
        for name, value in ("index", index), ("lock", lock), ("host", self.host_address):
            record[thread_pool.Worker.fields.index(name)] = value  # calls write the other fields
        start = _python("PyThread_start_new_thread", ctypes.c_long, pointer, pointer)
        with stack_size(_STACK_BYTES):
            return bool(start(self._library.addresses["worker"], record.ctypes.data) != -1)

    def _forget_workers(self) -> None:
        """A forked child has none of its parent's threads."""
        self._pool[:] = 0
        self._threads, self.workers = 1, dict[int, object]()


_instances: list[Runtime] = []


def runtime() -> Runtime:
    if not _instances:
        _instances.append(Runtime())  # should two threads get here, both use the first
    return _instances[0]
