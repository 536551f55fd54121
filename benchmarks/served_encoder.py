"""all-MiniLM-L6-v2, served by name, beside local PyTorch and beside PyTorch behind a plain FastAPI route.

Run as a script, it is that FastAPI server.
"""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import random
import runpy
import socket
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

import tensorwire as tw
from measuring import HERE, MIB, Row, Setting, child, duration, paired

EXAMPLE = runpy.run_path(str(HERE.parent / "examples/sentence_encoder.py"))
BUCKETS, CALLERS, OVERLOAD_SECONDS, MAX_OPEN = (16, 32, 64), 32, 60, 1000
_ROUTE = "/v1/programs/encoder/run"
Feed = dict[str, list[list[int]]]


def _encoder() -> Any:
    return EXAMPLE["Encoder"](transformers.AutoModel.from_pretrained(EXAMPLE["MODEL"])).eval()


def _sentences(count: int) -> list[Feed]:
    """Seeded strings of words, of a log-normal length with a median of 12, each padded to its bucket."""
    tokenize, draw = transformers.AutoTokenizer.from_pretrained(EXAMPLE["MODEL"]), random.Random(0)
    words, feeds = " ".join(EXAMPLE["SENTENCES"]).replace(".", "").split(), []
    for _ in range(count):
        text = " ".join(draw.choices(words, k=1 + int(12 * draw.lognormvariate(0, 0.6))))
        ids = tokenize(text, truncation=True, max_length=BUCKETS[-1])["input_ids"]
        padding = [0] * (next(size for size in BUCKETS if size >= len(ids)) - len(ids))
        feeds.append({"input_ids": [ids + padding], "attention_mask": [[1] * len(ids) + padding]})
    return feeds


class Answer(NamedTuple):
    status: int
    head: bytes
    body: bytes


class Caller:
    """A bare HTTP client on one connection, since a library's would take much of the cores that the servers need."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    async def to(cls, port: int) -> "Caller":
        return cls(*await asyncio.open_connection("127.0.0.1", port))

    async def ask(self, request: bytes) -> Answer:
        self._writer.write(request)
        head = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        length = int(head.partition(b"content-length:")[2].split()[0])
        return Answer(int(head.split()[1]), head, await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.close()


def _request(feed: Feed | None, path: str = _ROUTE) -> bytes:
    method, body = ("POST", json.dumps({"feed": feed})) if feed else ("GET", "")
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"{method} {path} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()


async def _call_all(port: int, requests: list[bytes], callers: int) -> list[Answer]:
    left, answers = iter(enumerate(requests)), {}

    async def call() -> None:
        with contextlib.closing(await Caller.to(port)) as caller:
            for n, request in left:
                answers[n] = answer = await caller.ask(request)
                assert answer.status == 200, answer

    await asyncio.gather(*(call() for _ in range(callers)))
    return [answers[n] for n in range(len(requests))]


def served_encoder(setting: Setting) -> Iterator[Row]:
    encoder, feeds, port = _encoder().to(_device(setting)), _sentences(400), setting.server.port
    tw.static.serve("encoder", EXAMPLE["exported"](_encoder()), batch="batch")
    requests = list(map(_request, feeds))

    def local(some: list[Feed]) -> list[Any]:
        return [_embed(encoder, feed) for feed in some]

    answers = asyncio.run(_call_all(port, requests, CALLERS))
    found = [json.loads(answer.body)["outputs"]["embedding"]["data"] for answer in answers]
    error = np.abs(np.array(found) - np.array(local(feeds))).max()
    yield Row(
        "Embeddings of 400 sentences, against PyTorch's", "", "", f"within {error:.1e}", "within 1e-4", error < 1e-4
    )

    times = paired(lambda: asyncio.run(_call_all(port, requests[:50], 1)), lambda: local(feeds[:50]), 9, 50, 0.1)
    limit = 1.1 + 1.5e-3 / times.baseline
    row = times.at_most("One request at a time", "local PyTorch", limit)
    yield dataclasses.replace(row, target=f"at most 1.1x plus 1.5 ms: {limit:.2f}x")

    with child("served_encoder.py", _device(setting)) as theirs:
        ours, baseline = (lambda p=p: asyncio.run(_call_all(p, requests, CALLERS)) for p in (port, int(theirs)))
        times = paired(ours, baseline, 7, len(requests), 0.1)
    yield times.faster(f"{CALLERS} callers of one sentence each, for each request", "PyTorch behind FastAPI", 1.5)
    yield asyncio.run(_overload(setting, requests, 10 / times.ours))


def _device(setting: Setting) -> str:
    return str(setting.place).replace("gpu", "cuda")


def _embed(encoder: Any, feed: Feed) -> Any:
    device = next(encoder.parameters()).device
    with torch.inference_mode():
        return encoder(**{name: torch.tensor(x, device=device) for name, x in feed.items()})["embedding"].cpu()


async def _overload(setting: Setting, requests: list[bytes], rate: float) -> Row:
    """Requests arrive at that rate, whatever has become of the earlier ones."""
    port, idle, outcomes, calls = setting.server.port, list[Caller](), Counter[str](), set[asyncio.Task[None]]()
    memory, probes = list[int](), list[float]()

    async def call(request: bytes) -> None:
        try:
            caller = idle.pop() if idle else await Caller.to(port)
            answer = await asyncio.wait_for(caller.ask(request), 30)
            idle.append(caller)
            is_refusal = answer.status == 503 and b"retry-after" in answer.head
            outcomes["answered" if answer.status == 200 else "refused" if is_refusal else "lost"] += 1
        except (OSError, EOFError):
            outcomes["lost"] += 1

    async def watch() -> None:
        with contextlib.closing(await Caller.to(port)) as caller:
            while True:
                start = time.monotonic()
                answer = await caller.ask(_request(None, "/readyz"))
                probes.append(time.monotonic() - start if answer.status == 200 else float("inf"))
                memory.append(sum(process.memory_info().rss for process in processes))
                await asyncio.sleep(0.5)

    processes, start, sent, endless = setting.server.processes(), time.monotonic(), 0, itertools.cycle(requests)
    watcher = asyncio.ensure_future(watch())
    while (elapsed := time.monotonic() - start) < OVERLOAD_SECONDS:
        for _ in range(min(int(elapsed * rate) - sent, MAX_OPEN - len(calls))):
            calls.add(task := asyncio.ensure_future(call(next(endless))))
            task.add_done_callback(calls.discard)
            sent += 1
        await asyncio.sleep(0.01)
    await asyncio.gather(*calls)
    is_watched = watcher.cancel()
    for caller in idle:
        caller.close()
    third = len(memory) // 3
    growth = statistics.median(memory[-third:]) - statistics.median(memory[third:-third])
    counts = ", ".join(f"{outcomes[word]:,} {word}" for word in ("answered", "refused", "lost"))
    figure = f"memory {growth / MIB:+.0f} MiB in the last third; the slowest probe {duration(max(probes))}"
    is_met = is_watched and not outcomes["lost"] and growth < 32 * MIB and max(probes) < 1
    times = 10 * sent / OVERLOAD_SECONDS / rate
    job = f"{times:.1f} times that load, {sent / OVERLOAD_SECONDS:,.0f} requests a second, for {OVERLOAD_SECONDS} s"
    return Row(job, counts, "", figure, "at 10 times: flat; none lost; probes answer", is_met and times > 9.9)


def _serve_with_fastapi(device: str) -> None:
    encoder, app = _encoder().to(device), FastAPI()

    class Body(BaseModel):
        feed: Feed

    @app.post(_ROUTE)
    def run(body: Body) -> dict[str, list[list[float]]]:
        return {"embedding": _embed(encoder, body.feed).tolist()}

    with socket.create_server(("127.0.0.1", 0)) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        print(sock.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([sock])


if __name__ == "__main__":
    _serve_with_fastapi(sys.argv[1])
