"""Code that starts a call's threads: our own pool's, or those of a host's OpenMP runtime.

The pool is an array of cache lines: a header, then a `Worker` for each thread but the caller's.
A worker whose thread was never started just never takes what is posted to it.
"""

from recurra.backends.cpu import abi
from recurra.backends.cpu.kernel import work_sharing
from recurra.jit.flow import Variable, either, loop, when, while_
from recurra.jit.ir import I32, I64, VOID, IrValue, Pointer, at_most, const
from recurra.jit.ir import call as invoke
from recurra.jit.record import Address, Integer, Record
from recurra.jit.target import Target

IDLE, POSTED, RUNNING, ASLEEP = range(4)
WORDS = abi.LINE // 8
_SPINS_BEFORE_SLEEP = 8192  # 0.1 to 0.4 ms


class PoolHeader(Record):
    busy = Integer()


class Worker(Record):
    state = Integer()
    call = Address()
    index = Integer()
    lock = Address()  # held, except to wake the worker
    host = Address()


def emit_worker(target: Target, work: IrValue, address: IrValue) -> None:
    worker = Worker(address)
    state, host = worker.field("state"), abi.Host(worker.host)
    with while_(lambda: const(I64, 0).equals(0)):
        work_sharing.spin(
            lambda spins: state.acquire().equals(IDLE) & (spins < _SPINS_BEFORE_SLEEP),
            host.relax,
            target,
        )
        for posted in either(state.replace(POSTED, RUNNING)):
            if posted:
                invoke(VOID, work, worker.call, worker.index)
                state.release(IDLE)
                continue
            with when(state.replace(IDLE, ASLEEP)):
                invoke(I32, host.acquire_lock, worker.lock, const(I32, 1))


def emit_openmp_task(work: IrValue, address: IrValue) -> None:
    """The host's whole team is asked for, as libgomp ends the threads that a team leaves out.

    Those that the call has no work for return at once.
    """
    call = abi.Call(address)
    index = invoke(I32, call.thread_number).convert("zext", I64)
    with when(index < call.threads):
        invoke(VOID, work, address, index)


def emit_reset(call: abi.Call) -> None:
    """Readies what a call's threads share, before any of them starts."""
    counters = Pointer(call.slot(abi.Fixed.SCRATCH).data, I64)
    work_sharing.clear(counters, at_most(2 * (call.threads + call.slices), work_sharing.MAX_ITEMS))


def emit_launch(target: Target, work: IrValue, openmp_task: IrValue, address: IrValue) -> None:
    call = abi.Call(address)
    for alone in either(call.threads.equals(1)):
        if alone:
            invoke(VOID, work, address, 0)
            continue
        emit_reset(call)
        for borrowed in either(call.parallel.differs(0)):
            if borrowed:
                count = call.host_threads.convert("trunc", I32)
                invoke(VOID, call.parallel, openmp_task, address, count, const(I32, 0))
            else:
                _on_own_pool(target, work, call)


def _on_own_pool(target: Target, work: IrValue, call: abi.Call) -> None:
    """Posts the call to the workers. While another call has them, it does all its items itself."""
    host = abi.Host(call.host)
    pool, helpers = PoolHeader(host.pool), Variable(0)
    acquired = pool.field("busy").replace(0, 1)
    with when(acquired):
        helpers.set(call.threads - 1)
    with loop(1, helpers.value + 1) as index:
        worker = Worker(host.pool + index * WORDS)
        worker.call = call.words
        with when(worker.field("state").exchange(POSTED).equals(ASLEEP)):
            invoke(VOID, host.release_lock, worker.lock)
    invoke(VOID, work, call.words, 0)
    with loop(1, helpers.value + 1) as index:
        state = Worker(host.pool + index * WORDS).field("state")
        with when(~state.replace(POSTED, IDLE)):  # one that has not started need not
            work_sharing.spin(lambda _: state.acquire().equals(RUNNING), host.relax, target)
    with when(acquired):
        pool.field("busy").release(0)
