"""Moving large tensors."""

import os
import time
from collections.abc import Iterator

import numpy as np

import tensorwire as tw
from bare import BULK, bare_socket
from measuring import MIB, Memory, Row, Setting, duration, memory_row, paired

UP, DOWN = "256 MiB up", "256 MiB down"


def bulk(setting: Setting) -> Iterator[Row]:
    array = np.random.default_rng(0).random(BULK // 4, np.float32)
    ends = [Memory(os.getpid()), Memory.of(setting.server)]
    resident = tw.asarray(array)
    extras = [ends[0].extra(), ends[1].extra() - BULK * resident.is_cpu]
    ends = [Memory(os.getpid()), Memory.of(setting.server)]
    back = resident.numpy()
    extras += [ends[0].extra() - BULK, ends[1].extra()]
    assert np.array_equal(back, array)
    with bare_socket() as bare:
        up = paired(lambda: tw.asarray(array), lambda: bare.up(array), rest=0.1)
        down = paired(resident.numpy, bare.down, rest=0.1)
    for job, times in (UP, up), (DOWN, down):
        setting.headline[job] = {"Bare socket": times.baseline, "Tensorwire": times.ours}
        yield times.faster(job, "bare socket", 0.85)
    yield memory_row("Extra memory for those, at the worse end", max(extras), 32 * MIB)


def over_4_gib(setting: Setting) -> Iterator[Row]:
    array = np.arange((4 << 30) // 8 + MIB, dtype=np.int64)
    size, start = array.size, time.perf_counter()
    resident = tw.asarray(array)
    del array
    back = resident.numpy()
    seconds, step = time.perf_counter() - start, 1 << 24
    whole = all(np.array_equal(back[n : n + step], np.arange(n, min(size, n + step))) for n in range(0, size, step))
    yield Row("A tensor over 4 GiB, up and down", duration(seconds), "", "whole" * whole, "arrives whole", whole)


def host_and_device(setting: Setting) -> Iterator[Row]:
    if setting.xp is np:
        return
    import cupyx

    pinned, local = cupyx.zeros_pinned(BULK // 4, np.float32), setting.xp.zeros(BULK // 4, np.float32)
    on_host, on_device = tw.ones(BULK // 4, dtype="float32", device="cpu"), tw.ones(BULK // 4, dtype="float32")
    assert tw.all(on_host.copy_to(setting.place) == on_device) and tw.all(on_device.copy_to("cpu") == on_host)
    there = paired(lambda: on_host.copy_to(setting.place), lambda: (local.set(pinned), setting.wait_local()))
    back = paired(lambda: on_device.copy_to("cpu"), lambda: local.get(out=pinned))
    yield there.faster("256 MiB from the server's host to its GPU", "pinned copy", 0.9)
    yield back.faster("And back", "pinned copy", 0.9)
