"""Requests that wait behind a held kernel, and then run as one."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

import tensorwire as tw
from serving.models import program_of, result, run
from sharing.members import refusal, until
from tensorwire import nn, static
from tensorwire_shared.limits import MAX_WAITING


@pytest.fixture
def vision(team, gate):
    """Their program `m` gives ten times each id, plus a bias. An id past 99 fails."""
    member = team.add("vision")
    with member.connect():
        table = tw.arange(100.0) * 10
        inputs = {"ids": (("batch", "length"), "int64"), "bias": (1,)}
        program = program_of(lambda ids, bias: tw.take(table, ids + tw.tan(bias * 0).astype("int64")) + bias, **inputs)
        static.serve("m", program, shared=True, batch="batch")
    member.http = httpx.Client(base_url=member.url, headers=member.http.headers, timeout=60, limits=httpx.Limits())
    with member.http:
        yield member


def waiting(member):
    return sum(row["mode"] == "request" and row["state"] != "closing" for row in member.status()["sessions"])


def behind_one(vision, gate, pool, feeds, caller=None):
    """The replies to come, of a request that is held in its kernel and of these."""
    replies = [pool.submit(run, vision, "m", ids=[[0]], bias=[0])]
    until(gate.runs)
    replies += [pool.submit(run, caller or vision, "m", **feed) for feed in feeds]
    until(lambda: waiting(vision) == len(replies))
    time.sleep(0.5)  # for the last to be decoded
    return replies


def test_those_that_agree_run_as_one_and_are_counted(team, vision, gate):
    feeds = [{"ids": [[n] * (1 + n % 2)] * (1 + n % 3), "bias": [n // 10]} for n in range(12)]
    with ThreadPoolExecutor(20) as pool:
        _, *replies = behind_one(vision, gate, pool, feeds, team.add("speech"))
        gate.open()
        for feed, reply in zip(feeds, replies):
            assert result(reply.result()) == (10 * np.array(feed["ids"]) + feed["bias"]).tolist()
    assert gate.runs() == 1 + 4  # for two lengths and two biases
    assert refusal(run(vision, "m", ids=[[1]])) == (400, "program")
    (row,) = vision.status()["programs"]
    assert (row["shared"], row["requests"], row["errors"], row["batch_size"]) == (True, 14, 1, 25 / 5) and row[
        "latency"
    ] > 0
    metrics, labels = vision.http.get("/metrics").text, 'program="m",user="vision"'
    for line in (
        f"requests_total{{{labels}}} 14",
        f'errors_total{{code="program",{labels}}} 1',
        f"batch_size_sum{{{labels}}} 25",
    ):
        assert f"tensorwire_program_{line}" in metrics
    assert f"tensorwire_program_latency_seconds_count{{{labels}}} 13" in metrics
    assert "tensorwire_program_requests_total{" not in team.add("text").http.get("/metrics").text


def test_a_bad_request_fails_alone(vision, gate):
    ids = [1, 2, 300, 4, 5, 6, 700, 8]
    with ThreadPoolExecutor(20) as pool:
        _, *replies = behind_one(vision, gate, pool, [{"ids": [[n]], "bias": [0]} for n in ids])
        gate.open()
        for n, reply in zip(ids, (reply.result() for reply in replies)):
            assert f"index {n} is out" in reply.text if n > 99 else result(reply) == [[10 * n]]


def test_a_full_queue_refuses_at_once_and_only_that_user(team, vision, gate):
    with ThreadPoolExecutor(MAX_WAITING + 1) as pool:
        replies = behind_one(vision, gate, pool, [{"ids": [[1]], "bias": [0]}] * (MAX_WAITING - 1))
        refused = run(vision, "m", ids=[[1]], bias=[0])
        assert (*refusal(refused), refused.headers["retry-after"]) == (503, "busy", "1")
        replies.append(pool.submit(run, team.add("speech"), "m", ids=[[1]], bias=[0]))
        assert vision.http.get("/readyz").is_success
        gate.open()
        assert [result(reply.result()) for reply in replies[1:]] == [[[10]]] * MAX_WAITING


def call_by_socket(team, member, ids):
    body = json.dumps({"feed": {"ids": ids, "bias": [0]}})
    head = f"Host: localhost\r\nAuthorization: Bearer {member.token}\r\nContent-Length: {len(body)}"
    sock = socket.create_connection(("127.0.0.1", team.server.port))
    sock.sendall(f"POST /v1/programs/m/run HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
    return sock


def test_a_request_whose_caller_has_gone_is_dropped(team, vision, gate):
    with ThreadPoolExecutor(2) as pool:
        replies = behind_one(vision, gate, pool, [{"ids": [[1]], "bias": [0]}])
        with call_by_socket(team, vision, [[2, 2]]):
            until(lambda: waiting(vision) == 3)
        until(lambda: waiting(vision) == 2)
        gate.open()
        assert [result(reply.result()) for reply in replies] == [[[0]], [[10]]]
    assert gate.runs() == 2


def test_a_batch_outlasts_the_caller_in_whose_session_it_runs(team, vision, gate):
    with ThreadPoolExecutor(2) as pool:
        first = call_by_socket(team, vision, [[0, 0]])
        until(gate.runs)
        reply = pool.submit(run, vision, "m", ids=[[1]], bias=[0])
        until(lambda: waiting(vision) == 2)
        with first, call_by_socket(team, vision, [[2]]):
            until(lambda: waiting(vision) == 3)
            time.sleep(0.5)
            gate.let_one_through()
            until(lambda: gate.runs() == 2)
        until(lambda: waiting(vision) == 1)
        gate.open()
        assert result(reply.result()) == [[10]]


CROSSING = {
    "mean": lambda x: x - tw.mean(x, 0),
    "softmax": lambda x: nn.softmax(x, 0),
    "a product with itself": lambda x: x @ x.T @ x,
    "a reversal": lambda x: x[::-1],
    "the first row": lambda x: x + x[0],
    "the size": lambda x: x / x.shape[0],
    "the rows' numbers": lambda x: x + tw.arange(x.shape[0])[:, None],
    "a table by row": lambda x: x + tw.ones((9, 3))[: x.shape[0]],
    "a scramble": lambda x: x.reshape(3, -1).T,
    "rows by data": lambda x: x[x[:, 0].astype("int64")],
    "attention": lambda x: nn.scaled_dot_product_attention(x, x, x),
    "a roll": lambda x: tw.roll(x, 1),
    "inside a branch": lambda x: static.cond(tw.asarray(True), lambda: tw.cumulative_sum(x, axis=0), lambda: x),
    "the row before": lambda x: x[tw.arange(x.shape[0]) - 1],
    "rows counted down": lambda x: x[tw.arange(x.shape[0] - 1, -1, -1)],
    "rows added in pairs": lambda x: tw.scatter_add(tw.zeros(x.shape), tw.arange(x.shape[0]) // 2, x),
    "the first row in a branch": lambda x: static.cond(
        tw.asarray(True), lambda: x[tw.arange(x.shape[0]) * 0], lambda: x
    ),
    "every row's columns": lambda x: tw.scatter_add(x, x[:, 0].astype("int64"), 1.0, axis=1),
    "a sum in einsum": lambda x: tw.einsum("bi,cj->bj", x, x),
    "keys of all rows": lambda x: nn.scaled_dot_product_attention(x[:, None], x, x),
    "a norm over both axes": lambda x: nn.layer_norm(x, tw.ones((1, 3))),
    "the size as a start": lambda x: x + tw.arange(x.shape[0], x.shape[0] + 3),
    "the size as a fill": lambda x: x + tw.full(x.shape, x.shape[0]),
    "two orders of merging": lambda x: (x.reshape(-1) + x.T.reshape(-1)).reshape(-1, 3),
    "a tiled table": lambda x: x + tw.tile(tw.arange(3.0), x.shape[0]).reshape(3, -1).T,
    "no rows left": lambda x: tw.sum(x),
}


@pytest.mark.parametrize("name", CROSSING)
def test_a_program_whose_rows_affect_each_other_cannot_batch(session, name):
    with pytest.raises(tw.ProgramError, match="cannot batch along 'batch'"):
        static.serve("crossing", program_of(CROSSING[name], x=("batch", 3)), batch="batch")


APART = {
    "rows merged with an outer axis": lambda x: tw.exp(x.T.reshape(-1, 1)).reshape(3, -1).T,
    "each row's own column": lambda x: x[tw.arange(x.shape[0]), tw.argmax(x, 1)],
    "a repeated token": lambda x: tw.concat([tw.tile(tw.ones((1, 2)), (x.shape[0], 1)), x], 1),
    "a product in einsum": lambda x: tw.einsum("bi,bj->bij", x, x),
}


@pytest.mark.parametrize("name", APART)
def test_a_program_that_keeps_its_rows_apart_can_batch(session, name):
    static.serve("apart", program := program_of(APART[name], x=("batch", 3)), batch="batch")
    static.unserve("apart")
    rows = np.random.default_rng(0).random((5, 3))
    joined, *alone = (
        static.Executor().run(program, {"x": x}, list(program.outputs))[0] for x in (rows, rows[:2], rows[2:])
    )
    np.testing.assert_allclose(joined, np.concat(alone), rtol=1e-6)


def test_an_unknown_size_is_refused_with_the_names(session):
    with pytest.raises(tw.ProgramError, match="the named sizes are rows"):
        static.serve("m", program_of(lambda x: x + 1, x=("rows", 3)), batch="batch")
