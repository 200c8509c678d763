"""Runs cases in processes of their own, so that a fault or a hang costs one case and no more."""

import collections
import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Sequence

from tools.gpu_check.results import FAILED, NOT_RUN, Case, Outcome

Outcomes = Outcome | dict[str, Outcome]
_LATE = Outcome(NOT_RUN, "the time ran out")


def run(
    cases: Sequence[Case], emulated: bool, processes: int, deadline: float, patience: float
) -> list[Outcomes]:
    """`deadline` is on the monotonic clock. A case that takes over `patience` seconds has hung."""
    outcomes: list[Outcomes] = [_LATE] * len(cases)
    waiting = collections.deque(enumerate(cases))
    workers = [_Worker(emulated) for _ in range(min(processes, len(cases)))]

    def attend(worker: _Worker) -> None:
        with contextlib.suppress(IndexError):
            while time.monotonic() < deadline:
                index, case = waiting.popleft()
                outcomes[index] = worker.run(case, deadline, patience)
        worker.stop()

    with concurrent.futures.ThreadPoolExecutor(len(workers) or 1) as pool:
        try:
            list(pool.map(attend, workers))
        finally:  # Ctrl-C does not reach the workers, which have process groups of their own
            waiting.clear()
            for worker in workers:
                worker.stop()
    return outcomes


class _Worker:
    def __init__(self, emulated: bool) -> None:
        self._emulated, self._process = emulated, None

    def run(self, case: Case, deadline: float, patience: float) -> Outcomes:
        if self._process is None:
            spawn = multiprocessing.get_context("spawn")
            self._pipe, theirs = spawn.Pipe()
            self._process = spawn.Process(target=_serve, args=(theirs, self._emulated))
            self._process.start()
            theirs.close()
        left = deadline - time.monotonic()
        try:
            self._pipe.send(case)
            if not self._pipe.poll(min(left, patience)):
                self.stop()
                return _LATE if left < patience else Outcome(FAILED, f"hung for {patience:.0f} s")
            outcome, healthy = self._pipe.recv()
        except (EOFError, ConnectionError):
            return Outcome(FAILED, f"the process died with code {self.stop()}")
        if not healthy:
            self.stop()
        return outcome

    def stop(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with compute-sanitizer and what that started
        process.kill()
        process.join()
        return process.exitcode


def _serve(pipe, emulated: bool) -> None:
    os.setpgid(0, 0)
    import torch

    from tools.gpu_check.machine import Machine

    torch.set_num_threads(1)
    machine = Machine(emulated)
    while True:
        case, healthy = pipe.recv(), True
        try:
            torch.manual_seed(0)
            outcome = case.check(machine, *case.arguments)
            machine.wait()
        except Exception as error:
            traceback.print_exc()
            outcome = Outcome(FAILED, f"{type(error).__name__}: {error}")
            try:
                machine.wait()
            except RuntimeError:
                healthy = False
        pipe.send((outcome, healthy))
