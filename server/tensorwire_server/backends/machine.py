"""How much of this machine the process may use, a container's allowance included."""

import math
import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def _numbers(root: Path, name: str) -> list[int]:
    """The positive numbers in a control file. Its word for no limit is `max` or -1."""
    try:
        return [int(word) for word in (root / name).read_text().split() if word.isdigit()]
    except OSError:
        return []


def _groups(root: Path) -> list[Path]:
    """This process's control group and its ancestors. A container sees its own as the root; systemd nests."""
    membership = Path("/proc/self/cgroup")
    lines = membership.read_text().splitlines() if membership.exists() else []
    own = next((Path(line[3:].lstrip("/")) for line in lines if line.startswith("0::")), Path())
    return [root / part for part in (own, *own.parents)]


def memory_bytes(root: Path = CGROUP) -> int:
    limits = [limit for group in _groups(root) for limit in _numbers(group, "memory.max")]
    return min([int(psutil.virtual_memory().total), *limits, *_numbers(root, "memory/memory.limit_in_bytes")])


def cpu_count(root: Path = CGROUP) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(group, "cpu.max") for group in _groups(root)]
    quotas.append(_numbers(root, "cpu/cpu.cfs_quota_us") + _numbers(root, "cpu/cpu.cfs_period_us"))
    return min([cores, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])
