"""Sessions do not hold each other up, or mix up their answers."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorwire as tw
from servers import serve
from sharing.members import Member, until


def test_probes_and_other_sessions_answer_beside_a_long_kernel():
    # A product of integer matrices gets no help from BLAS, so this one takes minutes. The server is killed instead.
    with contextlib.ExitStack() as cleanup, serve() as server:
        member = Member(server.url, None, cleanup)
        busy = tw.connect(server.url)
        cleanup.callback(busy.__exit__, Exception)
        x = tw.ones((8000, 8000), dtype="int16")
        held = [tw.asarray(1) + n for n in range(100)]  # a long batch, which takes a turn
        held.append(x @ x)
        until(lambda: member.used("cpu") > 2 * 8000 * 8000 * 2)
        for transport in "stream", "http":
            with tw.connect(server.url, transport=transport):
                count = tw.asarray(0)
                for _ in range(2000):
                    count += 1
                assert count.item() == 2000
                assert (tw.ones((300, 300)) @ tw.ones(300)).sum().item() == 90_000
        for path in "/healthz", "/readyz", "/metrics":
            assert member.http.get(path).status_code == 200
        assert member.http.post("/v1/ops/add", json={"inputs": [[1], 2]}).json()["outputs"][0]["data"] == [3]
        assert [(s["id"], s["state"]) for s in member.status()["sessions"]] == [(busy.id, "busy")]


@pytest.fixture(scope="module")
def one_core():
    with serve(env={"OPENBLAS_NUM_THREADS": "1"}) as running:
        yield running


@pytest.mark.parametrize(
    ("kernel", "shape", "dtype"),
    [
        (tw.linalg.det, (3500, 3500), "float64"),
        (tw.linalg.svdvals, (40_000, 500), "float64"),
        (lambda x: x @ x.T, (22, 3_000_000), "int8"),
    ],
    ids=["det", "svdvals", "matmul"],
)
def test_the_server_answers_beside_a_long_kernel_with_a_small_result(one_core, kernel, shape, dtype):
    """NumPy judges by the result's size whether to let go of the interpreter lock."""
    with contextlib.ExitStack() as cleanup:
        member = Member(one_core.url, None, cleanup)
        member.connect()
        x = tw.ones(shape, dtype=dtype) if dtype == "int8" else tw.random.uniform(shape)
        tw.synchronize()
        with ThreadPoolExecutor(1) as pool:
            result, answers = pool.submit(lambda: kernel(x).numpy()), 0
            while not result.done():
                answers += member.status()["sessions"][0]["state"] == "busy"
            result.result()
        assert answers >= 12


def test_64_sessions_at_once_get_right_answers(team, place):
    members, start, inputs = [team.add(f"user{n}") for n in range(4)], threading.Barrier(64), []
    for n in range(64):
        members[n % 4].connect("http" if n % 8 > 5 else "stream")
        data = np.random.default_rng(n).integers(-99, 99, 20_000 if n % 3 else 5)
        inputs.append((tw.asarray(data), data))

    def compute(x):
        for step in range(30):
            x = (x * 3 + step) % 1009
            x[step % 5] += 1
            if step % 10 == 0:
                x = x + int(x.sum())
        return np.asarray(x)

    def check(pair):
        start.wait(60)
        np.testing.assert_array_equal(*map(compute, pair))

    with ThreadPoolExecutor(64) as pool:
        list(pool.map(check, inputs))
    assert [len(member.status()["sessions"]) for member in members] == [16] * 4
    inputs.clear()
    until(lambda: [member.used(place) for member in members] == [0] * 4)
