"""More threads than cores, few cores, and small stacks."""

import math

import pytest

from platforms import needs_linux
from processes import run_python
from recurra.base.system.cgroups import cpu_quota, memory_limit


@needs_linux
def test_the_most_threads_on_one_core():
    code = """
        import os, gradients, nets, recurra
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        assert recurra.get_num_threads() == 1
        net = nets.random_net(nets.SHIPPED["lstm"], "cpu", 47, 257)
        xs = [nets.random_input(net, *shape) for shape in ((30, 1), (10, 9), (2, 1100))]
        problem = gradients.random_problem(recurra.Spec(nets.SHIPPED["rnn"], 47, 257), 2, 1100)
        expected, alone = tuple(map(net, xs)), problem.gradients("cpu")
        recurra.set_num_threads(256)
        nets.assert_same_bits(tuple(map(net, xs)), expected)
        forced = recurra.Net(net.spec, net.weights, algorithm="persistent_static")
        nets.assert_same_bits(forced(xs[0]), expected[0])
        gradients.assert_all_close(problem.gradients("cpu"), alone, 1e-4)
        assert len(os.listdir("/proc/self/task")) == 256
    """
    run_python(code)


@needs_linux
def test_a_forked_worker_that_pins_itself_gets_one_thread():
    code = """
        import os, recurra
        recurra.get_num_threads()
        if not (child := os.fork()):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            os._exit(recurra.get_num_threads() - 1)
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(code)


@needs_linux
def test_threads_that_the_system_refuses_are_done_without():
    code = """
        import os, resource, nets, recurra
        recurra.set_num_threads(1)
        net = nets.random_net(nets.SHIPPED["lstm"], "cpu", 47, 257)
        expected = net(x := nets.random_input(net, 2, 1100))
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (128 << 20),) * 2)
        recurra.set_num_threads(256)
        forced = recurra.Net(net.spec, net.weights, algorithm="persistent_static")
        y = forced(x[:, :1])[0]
        assert 1 < len(os.listdir("/proc/self/task")) < 256
        assert y.tobytes() == expected[0][:, :1].tobytes()
    """
    run_python(code)


V1 = "5:cpu,cpuacct:/jobs/7\n4:memory:/jobs/7\n1:name=systemd:/other\n"


@pytest.mark.parametrize(
    ("membership", "cpu", "memory", "limited"),
    [
        ("0::/\n", "cpu.max", "memory.max", True),
        ("0::/jobs/7\n", "jobs/7/cpu.max", "jobs/7/memory.max", True),
        ("0::/jobs/7\n", "jobs/cpu.max", "jobs/memory.max", True),
        ("0::/jobs/7\n", "jobs/8/cpu.max", "jobs/8/memory.max", False),
        (V1, "cpu/jobs/7/cpu.cfs_quota_us", "memory/jobs/7/memory.limit_in_bytes", True),
        (V1, "cpu/cpu.cfs_quota_us", "memory/memory.limit_in_bytes", True),
        (V1, "cpu/other/cpu.cfs_quota_us", "memory/other/memory.limit_in_bytes", False),
    ],
)
def test_the_limits_of_a_control_group_and_of_its_ancestors(
    tmp_path, membership, cpu, memory, limited
):
    files = {"jobs/7/cpu.max": "max 100000", "jobs/7/memory.max": "max", memory: "1000000"}
    files[cpu] = "50000 50000" if cpu.endswith("max") else "50000"
    files[cpu.replace("quota", "period")] = files[cpu]
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    (own := tmp_path / "membership").write_text(membership)
    assert cpu_quota(tmp_path, own) == (1 if limited else math.inf)
    assert (memory_limit(tmp_path, own) == 1_000_000) == limited


SMALL_STACK = """
import threading, numpy as np, nets, recurra
from concurrent.futures import ThreadPoolExecutor

def on_a_small_stack(work):
    threading.stack_size(128 << 10)
    result = ThreadPoolExecutor(1).submit(work).result()
    assert threading.stack_size(0) == 128 << 10
    nets.assert_same_bits(result, work())
"""


def test_a_thread_with_a_small_stack_compiles_and_runs_the_deepest_integer_product(tmp_path):
    code = """
def work():
    net = nets.random_net(nets.SHIPPED["rnn"], "cpu", 1 << 14, 40, weight_dtype="int8")
    return net(nets.random_input(net, 5, 9))
on_a_small_stack(work)
"""
    run_python(SMALL_STACK + code, RECURRA_CACHE_DIR=str(tmp_path))


def test_a_thread_with_a_small_stack_runs_the_most_layers():
    code = """
def work():
    net = nets.random_net(nets.SHIPPED["lstm"], "cpu", num_layers=1024, direction="bidirectional")
    return net(nets.random_input(net, 2, 2))
on_a_small_stack(work)
"""
    run_python(SMALL_STACK + code)


def test_workers_do_not_take_the_applications_stack_size():
    code = """
        import threading, nets, recurra
        net = nets.random_net(nets.SHIPPED["rnn"], "cpu", 1 << 14, 40, weight_dtype="int8")
        recurra.set_num_threads(1)
        expected = net(x := nets.random_input(net, 5, 64))
        threading.stack_size(32 << 10)
        recurra.set_num_threads(4)
        for _ in range(10):
            nets.assert_same_bits(net(x), expected)
    """
    run_python(code)
