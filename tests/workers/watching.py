"""A team's workers, seen from outside."""

import contextlib

import httpx
import psutil

from sharing.members import until


def worker_of(member):
    (row,) = [row for row in member.status()["workers"] if row["user"] == member.status()["user"]]
    return psutil.Process(row["pid"])


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def start_stuck(member, op):
    """Issue an op that never ends in a session of its own, through REST. Gives the session's path."""
    session = member.open()
    with contextlib.suppress(httpx.TimeoutException):
        member.http.post(f"{session}/ops/{op}", json={"inputs": [[1.0]]}, timeout=0.2)
    until(lambda: any(row["op"] == op for row in member.status()["sessions"]))
    return session
