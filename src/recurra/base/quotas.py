"""The memory, CPU time and caches that the machine and its control groups grant this process."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
CPUS = Path("/sys/devices/system/cpu")


def _group_settings(cgroups: Path, membership: Path, *names: str) -> Iterator[str]:
    """The texts of these files in each control group that holds this process, joined by spaces.

    The limits of a group's ancestors bind too. A name is "file", or "controller/file" in version 1.
    """
    controller, groups = str(Path(names[0]).parent), {Path()}
    with contextlib.suppress(OSError):
        for line in membership.read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in (controllers or ".").split(","):
                own = Path(path.lstrip("/"))
                groups |= {own, *own.parents}
    for group in groups:
        files = [cgroups / controller / group / Path(name).name for name in names]
        with contextlib.suppress(OSError):
            yield " ".join(file.read_text().strip() for file in files)


def memory_limit(cgroups: Path = CGROUPS, membership: Path = MEMBERSHIP) -> float:
    """Bytes of physical memory, or the limit of the container, service or job if that is lower."""
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        limits += map(int, filter(str.isdigit, _group_settings(cgroups, membership, name)))
    return min(limits)


def cpu_quota(cgroups: Path = CGROUPS, membership: Path = MEMBERSHIP) -> float:
    """The cores' worth of time that the container, service or job may use."""
    quotas = [math.inf]
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        settings = map(str.split, _group_settings(cgroups, membership, *names))
        quotas += [int(quota) / int(period) for quota, period in settings if quota.isdigit()]
    return min(quotas)


def l2_caches(cpus: Path = CPUS, allowed: Iterable[int] | None = None) -> list[int]:
    """The bytes of each L2 cache that serves the `allowed` processors; none if it is not known."""
    sizes = {}
    with contextlib.suppress(OSError, AttributeError):
        for cpu in allowed or os.sched_getaffinity(0):
            cache = cpus / f"cpu{cpu}" / "cache" / "index2"
            size = (cache / "size").read_text().strip().removesuffix("K")
            sizes[(cache / "shared_cpu_list").read_text()] = int(size) << 10
    return list(sizes.values())
