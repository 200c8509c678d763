"""The memory and CPU time that Linux's control groups grant this process."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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
    """The bytes that the container, service or job may use."""
    limits = [math.inf]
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
