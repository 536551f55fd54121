"""Each stated limit: what is within it works, and what is past it gets a message that names it."""

import contextlib
import json
import re
import socket

import httpx
import pytest

import tensorwire as tw
from servers import ROOT, serve
from sharing.decoder_targets import nested_branches, saved_program
from sharing.members import MIB, Batches, Member, batch, refusal, until
from tensorwire_shared import limits, wire
from tensorwire_shared.calls import Call

TOO_MUCH = (413, "limit_exceeded")
LOWERED = {"MAX_TENSORS": 500, "MAX_NAMES": 5, "MAX_CONNECTIONS": 20, "IDLE_CONNECTION_SECONDS": 2}


@pytest.fixture(scope="module")
def lowered_server(place):
    """The same server with smaller numbers, for the limits that take long to reach."""
    with serve(
        places=place, everywhere=f"from tensorwire_shared import limits; vars(limits).update({LOWERED})"
    ) as running:
        yield running


@pytest.fixture
def lowered(lowered_server):
    with contextlib.ExitStack() as cleanup:
        yield Member(lowered_server.url, None, cleanup)


def raw(server, data=b""):
    sock = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    sock.sendall(data)
    return sock


def test_the_page_states_every_limit_that_the_server_reports(team):
    page = (ROOT / "docs/security.md").read_text("utf-8")
    stated = re.findall(r"\| ([\d,]+)( MiB| GiB)?[^|]*\| `((?:max|idle)_\w+)`", page)
    numbers = {name: limits.parse_size(number.replace(",", "") + unit) for number, unit, name in stated}
    assert numbers == team.add("vision").http.get("/v1/info").json()["limits"]


def test_rank(team):
    vision = team.add("vision")
    vision.connect()
    assert (tw.ones((1,) * 64) + 1).numpy().shape == (1,) * 64
    with pytest.raises(tw.LimitError, match="at most 64 axes"):
        tw.ones((1,) * 65)
    reply = vision.http.post("/v1/ops/abs", json={"inputs": [{"shape": [1] * 65, "data": [1]}]})
    assert reply.is_client_error
    assert "at most 64" in reply.text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (wire.PREFIX.pack(wire.BIN32, 16 * MIB + 1), "a header may take 16.0 MiB"),
        (wire.frame(b"\x91" * 2000 + b"\0"), "nested more than 1024 levels"),
        (batch(1, uploads=[(1, ("int8", (1,) * 65, "cpu", "NCHW"))]), "at most 64 axes"),
        (batch(1, uploads=[(1, ("int8", (2**62, 4), "cpu", "NCHW"))]), "too big to address"),
    ],
    ids=["header", "nesting", "rank", "size"],
)
def test_a_batch_past_a_limit_is_refused_and_the_session_goes_on(team, data, message):
    batches = Batches(team.add("vision"))
    with pytest.raises(tw.LimitError, match=message):
        batches.send(data)
    assert batches.send(batch(1, ("sync", 1))) == [(1, 0, None, ((None, None),))]


def test_unacknowledged_batches(team):
    batches = Batches(team.add("vision"))
    assert len(batches.send(b"".join(batch(n) for n in range(1, 65)), last=64)) == 64
    with pytest.raises(tw.LimitError, match="64 replies"):
        batches.send(batch(65) + batch(66), last=66)


def test_lists_in_one_message(team):
    body = wire.pack({"inputs": [[()] * (limits.MAX_CONTAINERS + 1)]})
    reply = team.add("vision").http.post(
        "/v1/ops/abs", content=body, headers={"Content-Type": wire.MSGPACK, "Accept": "application/json"}
    )
    assert refusal(reply) == TOO_MUCH
    assert "2,000,000 lists" in reply.text


@pytest.mark.parametrize(
    ("line", "kind", "limit"),
    [
        ("POST /v1/ops/add", "application/json", 32 * MIB),
        ("POST /v1/ops/add", wire.MSGPACK, 1024 * MIB),
        ("PUT /v1/programs/big", "application/octet-stream", 1 << 50),
    ],
)
def test_a_long_body_is_refused_before_it_is_sent(server, line, kind, limit):
    head = f"{line} HTTP/1.1\r\nHost: localhost\r\nContent-Type: {kind}\r\nContent-Length: {limit + 1}\r\n\r\n"
    with raw(server, head.encode()) as sock:
        assert sock.makefile("rb").readline().split()[1] == b"413"


def test_a_body_of_unstated_length(team):
    assert refusal(team.add("vision").http.post("/v1/ops/add", content=iter([b" " * MIB] * 33))) == TOO_MUCH


def test_long_headers(server):
    with raw(server, b"GET /healthz HTTP/1.1\r\nX: " + b"x" * 64 * 1024) as sock:
        assert b"may take 64 KiB" in sock.makefile("rb").read()


@pytest.mark.parametrize("depth", [100, 900, 100_000])
@pytest.mark.parametrize("template", ['{"inputs": [%s]}', '{"inputs": [[1]], "attrs": {"axis": %s}}'])
def test_deep_json(team, template, depth):
    reply = team.add("vision").http.post("/v1/ops/sum", content=template % ("[" * depth + "1" + "]" * depth))
    assert reply.status_code in (400, 413)
    assert len(reply.json()["error"]["message"]) < 500


def test_elements_in_a_json_reply(team):
    http = team.add("vision").http
    for shape in [4_000_001], [10**9, 0]:
        reply = http.post("/v1/ops/full", json={"attrs": {"shape": shape, "fill_value": 0, "dtype": "int8"}})
        assert refusal(reply) == TOO_MUCH
        assert "4,000,000 elements" in reply.text


def test_nested_branches(team, place):
    def run(depth):
        call = Call("run", {"inputs": [0], "outputs": [1], "place": place}).packed
        one = ("put", 2, ("float64", (), str(place), "NCHW"), memoryview(b"\0\0\0\0\0\0\xf0\x3f"))
        instructions = ("define", 1, nested_branches(depth).packed), one, (call, 3, 1, 2), ("get", 4, 3)
        return Batches(vision).send(batch(1, *instructions))[0][3][0]

    vision = team.add("vision")
    assert memoryview(run(32)[1][1]).cast("d")[0] == -1
    assert run(33)[0][1:] == ("limit_exceeded", "branches and loops may be nested 32 deep")


def test_a_programs_size(team):
    fields = wire.unpack(saved_program()) | {"block": bytes(12 * MIB + 1)}
    reply = team.add("vision").http.put("/v1/programs/big", content=wire.pack(fields))
    assert refusal(reply) == TOO_MUCH
    assert "12.0 MiB" in reply.text


def test_nested_containers_and_long_names(team):
    team.add("vision").connect()
    tree = json.loads("[" * 32 + "1" + "]" * 32)
    tw.publish("n" * 256, tree)
    assert tw.lookup("n" * 256) == tree
    with pytest.raises(tw.LimitError, match="nested 32 deep"):
        tw.publish("deep", [tree])
    with pytest.raises(tw.InvalidArgumentError, match="1 to 256"):
        tw.publish("n" * 257, tree)


def test_sessions(team):
    vision = team.add("vision")
    sessions = [vision.open() for _ in range(256)]
    with pytest.raises(tw.LimitError, match="256 sessions"):
        vision.connect()
    team.add("speech").open()
    vision.http.delete(sessions[0])
    vision.connect()
    assert tw.asarray(1).item() == 1


def test_tensors(lowered):
    lowered.connect()
    one = tw.asarray(1)
    held = [one + n for n in range(499)]
    tw.synchronize()
    for _ in range(2):
        with pytest.raises(tw.LimitError, match="may hold 500 tensors"):
            (one + 1).item()
    del held[10:]
    assert (held[-1] + 1).item() == 11


def test_a_session_far_past_its_tensors_can_still_release_them(lowered):
    lowered.connect()
    one, held = tw.asarray(1), []
    with pytest.raises(tw.LimitError):
        held.extend(one + n for n in range(3000))
        tw.synchronize()
    held.clear()
    with contextlib.suppress(tw.LimitError):  # of the ops that were still queued
        tw.synchronize()
    assert (one + 1).item() == 2


def test_published_names_and_stored_programs(lowered):
    lowered.connect()
    lowered.http.headers["Connection"] = "close"  # or a slow machine would meet the short idle limit
    for n in 0, 1, 2, 3, 4, 0:
        tw.publish(f"name{n}", tw.asarray(n))
        lowered.http.put(f"/v1/programs/name{n}", content=saved_program()).raise_for_status()
    with pytest.raises(tw.LimitError, match="5 names"):
        tw.publish("name5", tw.asarray(5))
    assert refusal(lowered.http.put("/v1/programs/name5", content=saved_program())) == TOO_MUCH


def test_idle_connections_are_closed_but_an_idle_session_is_not(lowered, lowered_server):
    lowered.connect()
    x = tw.asarray(1)
    tw.synchronize()
    start = b"POST /v1/sessions HTTP/1.1\r\nHost: localhost\r\n"
    sent = [b"", start, start + b"Content-Length: 9\r\n\r\n{", start + b"\r\n"]
    for sock in [raw(lowered_server, data) for data in sent]:
        with sock:
            sock.makefile("rb").read()  # returns when the server hangs up
    assert (x + 1).item() == 2


def test_a_connection_is_idle_once_a_refused_requests_body_has_come(lowered_server):
    with raw(lowered_server, b"POST /unknown HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n") as sock:
        assert sock.recv(12) == b"HTTP/1.1 404"
        sock.sendall(b"{}")
        assert b"not_found" in sock.makefile("rb").read()


def test_connections(lowered_server):
    with contextlib.ExitStack() as sockets:
        *_, last = [sockets.enter_context(raw(lowered_server)) for _ in range(30)]
        assert b"already has 20 HTTP connections" in last.makefile("rb").read()

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{lowered_server.url}/healthz").is_success

    until(answers)
