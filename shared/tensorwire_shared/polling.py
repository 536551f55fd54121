"""Waiting for a peer that answers within microseconds.

A thread that sleeps on a socket wakes late and with cold caches, which takes longer than a small op does.
"""

import os
import select
from collections.abc import Callable
from time import perf_counter

POLL_SECONDS = 150e-6


def polling(descriptor: int, receive: Callable[[memoryview], int]) -> Callable[[memoryview], int]:
    """`receive`, which first polls for a moment if its last wait was that short. A distant peer costs no polling."""
    if not hasattr(select, "poll"):
        return receive
    poller, is_near = select.poll(), False
    poller.register(descriptor, select.POLLIN)

    def poll_and_receive(target: memoryview) -> int:
        nonlocal is_near
        soon = perf_counter() + POLL_SECONDS
        while is_near and not poller.poll(0) and perf_counter() < soon:
            os.sched_yield()  # the peer may be waiting for this very core
        count = receive(target)
        is_near = perf_counter() < soon
        return count

    return poll_and_receive
