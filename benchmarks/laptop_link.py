"""A slow link, through the tests' relay at 100 Mbit/s and 30 ms, and files on the server."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tensorwire as tw
from measuring import HERE, MIB, Memory, Paired, Row, Setting, duration, memory_row, paired, timed
from relay import DOWN, UP, Relay
from servers import clean_environment, serve

RATE, DELAY = 100e6 / 8, 0.03  # the delay is that of a whole round trip
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SCRIPTS = {
    '`model.to("tensorwire")`': f"""
import torch, transformers, tensorwire.torch
model = transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32, local_files_only=True)
print(model.to("tensorwire").lm_head.weight[7, 7].item())
""",
    "`tw.load`": """
import sys, tensorwire as tw
print(tw.load(sys.argv[1])["model.embed_tokens.weight"][7, 7].item())
""",
}


@contextlib.contextmanager
def _keeper(setting: Setting) -> Iterator[tuple[Any, Path]]:
    with tempfile.TemporaryDirectory() as folder, serve("--data-dir", folder, places=setting.place) as server:
        yield server, Path(folder)


def _weights() -> str:
    hub = importlib.import_module("huggingface_hub")
    hub.hf_hub_download(MODEL, "config.json")
    return hub.hf_hub_download(MODEL, "model.safetensors")


def second_run(setting: Setting) -> Iterator[Row]:
    for way, script in _SCRIPTS.items():
        with _keeper(setting) as (server, _), Relay(server.port, DELAY / 2, RATE) as relay:
            command, runs = [sys.executable, "-c", script, _weights()], []
            for _ in range(2):
                before, start = sum(relay.carried.values()), time.perf_counter()
                done = subprocess.run(
                    command, env=clean_environment(TENSORWIRE_URL=relay.url), capture_output=True, check=True
                )
                runs.append((time.perf_counter() - start, sum(relay.carried.values()) - before, done.stdout))
        (first, sent, value), (second, again, same) = runs
        assert value == same
        job = f"A second run of a script that puts SmolLM2-135M on the server by {way}"
        yield Paired(second, first, second / first).at_most(job, "the first", 0.2)
        sizes = f"{again / MIB:.2f} MiB", f"{sent / MIB:.0f} MiB, the first"
        yield Row("Its bytes", *sizes, f"{again / sent:.2%}", "under 1%", again < sent / 100)


def many_tensors(setting: Setting) -> Iterator[Row]:
    importlib.import_module("tensorwire.torch")
    path = _weights()
    weights = importlib.import_module("safetensors.torch").load_file(path)
    nbytes = sum(x.nbytes for x in weights.values())
    ways = {
        "`tw.load`": lambda: tw.load(path),
        "`tw.asarray`": lambda: [tw.asarray(x) for x in weights.values()],
        '`.to("tensorwire")`': lambda: [x.to("tensorwire") for x in weights.values()],
    }
    for way, upload in ways.items():
        with _keeper(setting) as (server, _), Relay(server.port, DELAY / 2, RATE) as relay, tw.connect(relay.url):
            tw.synchronize()
            seconds = timed(lambda upload=upload: (upload(), tw.synchronize()))  # type: ignore[misc]
        job, share = f"A first upload of its {len(weights)} tensors in bfloat16, by {way}", nbytes / RATE / seconds
        baseline = f"{duration(nbytes / RATE)}, the link's rate"
        yield Row(job, duration(seconds), baseline, f"{share:.0%} of the rate", "at least 90%", share >= 0.9)


def cuts(setting: Setting) -> Iterator[Row]:
    array = np.random.default_rng(0).integers(0, 256, 64 * MIB, np.uint8)
    for transport in "stream", "http":
        with Relay(setting.server.port, DELAY / 2, RATE) as relay, tw.connect(relay.url, transport=transport):
            x: Any = array
            for direction, job, move in (UP, "An upload", tw.asarray), (DOWN, "A download", lambda x: x.numpy()):
                before = relay.carried[direction]
                relay.cut_after(*[array.nbytes // 21] * 20, direction=direction)
                x = move(x)
                tw.synchronize()
                ratio = (nbytes := relay.carried[direction] - before) / array.nbytes
                job = f"{job} of 64 MiB that is cut 20 times, by {transport}"
                yield Row(job, f"{nbytes / MIB:.1f} MiB", "", f"{ratio:.3f}x the bytes", "at most 1.1x", ratio <= 1.1)
            assert relay.cuts == 40 and np.array_equal(x, array)


def cache_in_vain(setting: Setting) -> Iterator[Row]:
    """The same uploads to a server with a data folder and to one without."""
    rng = np.random.default_rng(0)
    for link, relayed, nbytes, pairs in ("loopback", False, 32 * MIB, 31), ("the slow link", True, 4 * MIB, 3):
        arrays = [rng.integers(0, 1 << 62, nbytes // 8) for _ in range(8)]
        with _keeper(setting) as (keeper, _), contextlib.ExitStack() as cleanup:

            def uploader(server: Any, relayed: bool = relayed, arrays: Any = arrays) -> Callable[[], None]:
                url = cleanup.enter_context(Relay(server.port, DELAY / 2, RATE)).url if relayed else server.url
                cleanup.enter_context(tw.connect(url))
                near = tw.zeros(1, dtype="int64")

                def upload() -> None:
                    for array in arrays:
                        array[0] += 1
                        total = near + array
                    assert total[0].item() == array[0]

                return upload

            times = paired(uploader(keeper), uploader(setting.server), pairs)
        yield times.at_most(f"Uploads that never repeat, with a data folder, over {link}", "without one", 1.05)


def remote_files(setting: Setting) -> Iterator[Row]:
    library = importlib.import_module("safetensors.numpy")
    arrays = {str(n): np.full(8 * MIB, n, np.float32) for n in range(32)}
    with _keeper(setting) as (server, folder), tw.connect(server.url):
        tensors, theirs = {name: tw.asarray(array) for name, array in arrays.items()}, folder / "theirs.safetensors"

        def library_saves() -> None:
            library.save_file(arrays, theirs)
            with theirs.open() as file:
                os.fsync(file.fileno())

        ends = [Memory(os.getpid()), Memory.of(server)]
        tw.save("x.safetensors", tensors, remote=True)
        loaded = tw.load("x.safetensors", remote=True)
        extra = ends[0].extra() + ends[1].extra() - (1 << 30) * (setting.xp is np)
        assert all(tw.all(loaded[name] == x) for name, x in tensors.items())
        del loaded
        saving = paired(lambda: tw.save("x.safetensors", tensors, remote=True), library_saves, 7)
        loading = paired(lambda: tw.load("x.safetensors", remote=True), lambda: library.load_file(theirs), 7, rest=0.2)
    yield saving.at_most("Saving 1 GiB with `remote=True`", "safetensors and `fsync`", 1.25)
    yield loading.at_most("Loading it", "safetensors", 1.25)
    yield memory_row("Extra memory for those, at both ends together", extra, 64 * MIB)


def light_install(setting: Setting) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder)
        pip = [sys.executable, "-m", "pip", "--python", f"{folder}/bin/python"]
        subprocess.run([*pip, "install", HERE.parent / "client"], check=True, capture_output=True)
        count = len(json.loads(subprocess.check_output([*pip, "list", "--format", "json"])))
        size = sum(path.lstat().st_blocks * 512 for path in Path(folder, "lib").rglob("*")) / 1e6
    yield Row("`pip install ./client`, on disk", f"{size:.0f} MB", "", f"{count} packages", "under 100 MB", size < 100)


JOBS = [second_run, many_tensors, cuts, cache_in_vain, remote_files, light_install]
