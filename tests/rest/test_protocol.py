"""docs/protocol.md is enough to write a client: each of its rules, through raw_client.py, on both transports."""

import contextlib
import json
import re
import struct
import typing

import msgpack
import numpy as np
import pytest
from msgpack import packb as pack

import tensorwire as tw
from rest.raw_client import Client, Posts, Refused, Stream, call, frame
from servers import ROOT
from tensorwire_shared import instructions

PAGE = (ROOT / "docs" / "protocol.md").read_text()
KINDS = {name: int(number) for number, name in re.findall(r"\| (\d+)(?: \|)? `([A-Z0-9]+)`", PAGE)}
ADD, TAKE = call("add"), call("take")


def typed(kind, value):
    return [KINDS[kind], value]


@pytest.fixture(params=[Stream, Posts])
def client(request, server):
    with contextlib.closing(Client("127.0.0.1", server.port, request.param)) as opened:
        yield opened


@pytest.fixture
def spec(place):
    return lambda *shape, dtype="int64": [dtype, list(shape), str(place), "NCHW"]


@pytest.fixture
def put(spec):
    return lambda id, *values: ["put", id, spec(len(values)), struct.pack(f"<{len(values)}q", *values)]


def numbers(value):
    (dtype, *_), data = value
    return np.frombuffer(data, dtype).tolist()


def test_the_page_lists_every_instruction_and_kind_of_attribute():
    listed = re.findall(r'^(?:\| )?`\["(\w+)", (?:id|ticket)', PAGE, re.MULTILINE)
    assert {instructions.kind_of((name, 0)) for name in listed} == set(typing.get_args(instructions.Control))
    assert {kind.name: kind.value for kind in tw.AttrKind} == KINDS


def test_the_example_byte_for_byte(client):
    batch, reply = map(bytes.fromhex, re.search(r"```hex\n(.*)\n(.*)\n```", PAGE).groups())
    shown = re.search(r"```text\n(\[1, 0.*)\n(.*)\n```", PAGE).groups()
    assert [frame(pack(eval(line, {"pack": pack, "nil": None}))) for line in shown] == [batch, reply]
    client.link.send(batch)
    assert client.link.read(len(reply), until=1) == reply


def test_opening_and_the_heartbeat(client, place):
    assert client.info["places"][0]["place"] == place
    assert 0 < client.info["heartbeat"] < client.info["lease"]
    stated = {"max_header_bytes": 16 << 20, "max_unacknowledged": 64, "max_tensors": 10**6, "max_block_depth": 32}
    assert client.info["limits"].items() >= stated.items()
    assert set(json.loads(client.request("POST", f"{client.path}/heartbeat"))) == {"busy", "connected"}


def test_ops_operands_and_queries(client, put, spec):
    reply = client.run(
        put(0, 0, 5, 7),
        [call("nonzero"), [1], 0],
        [call("astype", dtype=typed("DTYPE", "float32")), 2, 0],
        [call("multiply"), 3, 2, [0, 2.0]],
        *(0, 2, 999),
        *(["describe", 4, 1], ["get", 5, 3], ["sync", 6], ["stats", 7]),
    )
    described, product, synced, stats = reply.values
    assert (described, product[0], numbers(product)) == (spec(2), spec(3, dtype="complex64"), [0, 10j, 14j])
    assert (synced, stats) == (None, {"tensors": 2, "bytes": 16 + 24})


def test_kinds_of_attribute(client, put, other):
    there, three = typed("PLACE", str(other)), typed("SCALAR", ["int32", struct.pack("<i", 3)])
    reply = client.run(
        put(0, 10, 20, 30),
        put(1, 2, 0),
        [call("getitem", index=typed("INDEX", [None, "operand", "..."])), 2, 0, 1],
        [call("sum", axis=typed("INT32S", [0, 1]), keepdims=typed("BOOL", False)), 3, 2],
        [call("increment", value=typed("VAR", 1)), 4, 0, 3],
        [call("copy_to", place=there), 5, 4],
        [call("full", shape=typed("INT64S", [2]), fill_value=three, place=there), 6],
        *([call("random_normal", shape=typed("INT64S", [2]), place=there), id, [7], [id // 9]] for id in (7, 8, 9)),
        *(["get", 10 + id, id] for id in range(5, 10)),
    )
    copy, filled, *draws = reply.values
    assert (copy[0][2], numbers(copy)) == (other, [50, 60, 70])
    assert (filled[0][0], numbers(filled)) == ("int32", [3, 3])
    assert draws[0] == draws[1] != draws[2]


def test_data_follows_in_pieces_that_may_be_cut_anywhere(client, spec):
    large, small = np.arange(300_000), np.arange(8000)
    data = large.tobytes() + small.tobytes()
    reply = client.run(
        *(["get", 3, 0], ["get", 4, 1]),
        *(["get", ticket, 2] for ticket in range(5, 25)),  # more than a header holds inline
        uploads=[[0, spec(large.size)], [1, spec(0)], [2, spec(small.size)]],
        pieces=[data[:1], data[1 : large.nbytes + 3], data[large.nbytes + 3 :]],
    )
    assert [data for _, data in reply.values] == [large.tobytes(), b"", *[small.tobytes()] * 20]


def test_short_frames_sent_a_few_bytes_at_a_time(client, spec):
    data = bytes(range(256))
    message = pack(pack([1, 0, [["get", 1, 0]], [[0, spec(256, dtype="uint8")]]])) + pack(data)
    client.sent = 1
    for start in range(0, len(message), 23):
        client.link.send(message[start : start + 23])
    assert client.reply().values[0][1] == data


def test_a_failure_is_reported_once_and_spreads_only_to_what_uses_it(client, put):
    reply = client.run(
        *(put(0, 9), [TAKE, 1, 0, 0], [ADD, 2, 1, [1]], [call("absent"), 3, 0], [ADD, 4, 0, [1]]),
        *(["get", 5, 2], ["get", 6, 4], ["get", 7, 999]),
    )
    failure, more = reply.failed
    assert (failure[:2], more) == ([1, "invalid_index"], [3])
    spoiled, sound, unknown = reply.results
    assert (spoiled, numbers(sound[1]), unknown[0][:2]) == ([failure, None], [10], [None, "not_found"])
    assert client.run(["describe", 8, 2])[1:] == (None, [[failure, None]])


def test_a_write_that_fails_leaves_the_old_value(client, put):
    reply = client.run(put(0, 9), ["write", 0, ADD, 1, 0, [1]], 0, ["write", [1], TAKE, [2], 1, 1], 1, ["get", 3, 2])
    assert (reply.failed[0][:2], numbers(reply.results[0][1])) == ([2, "invalid_index"], [10])


@pytest.mark.parametrize(
    ("instruction", "origin", "code", "message"),
    [
        (["put", 1, ["int32", [2], "cpu", "NCHW"], bytes(7)], 1, "invalid_argument", "8 bytes, not 7"),
        (["put", 1, ["object", [1], "cpu", "NCHW"], bytes(8)], 1, "invalid_type", "'object'"),
        (["put", 1, ["int8", [-1], "cpu", "NCHW"], b""], 1, "invalid_argument", "negative"),
        (["put", 1, ["int8", [1], "gpu:63", "NCHW"], b"1"], 1, "invalid_argument", "gpu:63"),
        ([call("matmult"), 1, 0, 0], 1, "not_found", "'matmult'"),
        ([ADD, 1, 0, 77], 1, "not_found", "77"),
        ([ADD, 1, [1], [2]], 1, "protocol", "must be a tensor"),
        ([ADD, [1, 2], 0, 0], 1, "protocol", "1 results, not 2"),
        ([call("sum", axis=0), 1, 0], 1, "protocol", "[kind, value]"),
        (["fetch", 1, 0], None, "protocol", "not an instruction"),
    ],
)
def test_a_bad_instruction_stops_nothing(client, put, instruction, origin, code, message):
    reply = client.run(put(0, 4), instruction, ["get", 3, 0])
    assert reply.failed[0][:2] == [origin, code] and message in reply.failed[0][2]
    assert numbers(reply.results[0][1]) == [4]


def block(parameters, *instructions, results):
    """Each instruction is (call, operands, outputs)."""
    calls = [msgpack.unpackb(packed) for packed, _, _ in instructions]
    return [parameters, calls, [[n, *rest, None] for n, (_, *rest) in enumerate(instructions)], results]


VECTOR, COUNTER = ["int64", [None], None, "NCHW"], ["int64", [], None, None]


def test_a_program(client, put, other):
    program = block([[0, VECTOR], [1, VECTOR]], (ADD, [0, 1], [2]), (ADD, [2, [100]], [3]), results=[])
    variables = {"inputs": [0, 1], "outputs": [2, 3], "writes": [0]}
    run = call("run", place=typed("PLACE", str(other)), **{k: typed("INT64S", v) for k, v in variables.items()})
    reply = client.run(
        *(["define", 0, pack(program)], put(1, 1, 2), put(2, 10)),
        *(["write", 1, run, [3, 4], 0, 1, 2], 1, ["get", 5, 3], ["get", 6, 4]),
    )
    total, written = reply.values
    assert (total[0][2], numbers(total)) == (other, [11, 12])
    assert (written[0][2], numbers(written)) == (client.info["places"][0]["place"], [111, 112])


def test_a_branch_a_loop_and_a_write_through_a_view(client, put, place):
    here = typed("PLACE", str(place))
    branches = [block([[0, VECTOR]], (ADD, [0, [n]], [1]), results=[1]) for n in (1, -1)]
    cond = call("cond", branches=typed("BLOCKS", branches), captures=typed("VARS", [1]), place=here)
    parameters = [[0, COUNTER], [1, VECTOR], [2, VECTOR]]
    test = typed("BLOCK", block(parameters, (call("less"), [0, 2], [3]), results=[3]))
    body = typed("BLOCK", block(parameters, (ADD, [1, 1], [3]), results=[3]))
    loop = call("while_loop", cond=test, body=body, captures=typed("VARS", [1]), place=here)
    backwards = block([[0, VECTOR]], (call("getitem", index=typed("INDEX", [[None, None, -1]])), [0], [1]), results=[1])
    reply = client.run(
        *(put(0, 1, 2), put(1, 3), [call("less"), 2, 1, [0]]),
        [cond, 3, 2, 0],
        [loop, 4, 0, 1],
        [call("setitem", index=typed("INDEX", [0]), view=typed("BLOCK", backwards)), 5, 0, [9]],
        *(["get", 3 + id, id] for id in (3, 4, 5)),
    )
    assert list(map(numbers, reply.values)) == [[0, 1], [8, 16], [1, 9]]


def test_profile(client, put, place):
    started, events = client.run(put(0, 1), ["profile", 1, True], [ADD, 2, 0, 0], ["profile", 3, False]).values
    ((name, where, start, seconds),) = events
    assert (started, name, where) == ([], "add", place) and start >= 0 and seconds >= 0
    dropped = client.run(["profile", 4, True], [ADD, 5, 0, 0], ["profile", 6, None], ["profile", 7, False])
    assert dropped.values == [[], [], []]


def test_published_values_pass_to_and_from_the_sdk(client, session, put, spec):
    tree = ["dict", ["w", "rest"], [1, ["tuple", None, [["value", "text"], ["SelectedRows", 5, [0, 1]]]]]]
    reply = client.run(put(0, 4), put(1, 7), ["publish", 2, "raw", pack(tree), [0, 1]], 0, 1, ["published", 3])
    assert reply.values[0] is None and "raw" in reply.values[1]
    found = tw.lookup("raw")
    assert (found["w"].tolist(), found["rest"][0], found["rest"][1].numpy().tolist()) == ([7], "text", [0, 0, 0, 0, 7])

    tw.publish("raw", [tw.asarray([1, 2])])
    assert client.run(["lookup", 4, "raw"]).values == [[pack(["list", None, [0]]), [spec(2)]]]
    *nothing, value = client.run(["unpublish", 5, "raw"], ["unpack", 7, 4, [6]], 4, ["get", 8, 6]).values
    assert (nothing, numbers(value)) == ([None, None], [1, 2])
    assert client.run(["lookup", 9, "raw"]).results[0][0][:2] == [None, "not_found"]


def test_batches_need_not_wait_for_replies(client, put):
    client.run(put(0, 0))
    client.link.send(b"".join(client.batch([[ADD, n + 1, n, [1]], n]) for n in range(64)))
    assert [client.reply().number for _ in range(64)] == list(range(2, 66))
    assert numbers(client.run(["get", 65, 64]).values[0]) == [64]


@pytest.mark.parametrize("transport", [Stream, Posts])
def test_a_batch_that_is_sent_again_runs_once(client, put, transport):
    client.run(put(0, 1))
    batch = client.batch([["write", 0, ADD, 1, 0, [1]], 0, ["get", 2, 1], 1])
    client.link.send(batch)
    first = client.reply()
    client.reconnect(transport)
    client.link.send(batch)
    assert client.reply() == first
    assert numbers(first.values[0]) == [2]


def test_a_stale_connection_is_refused(client):
    client.reconnect()
    client.run()
    with pytest.raises(Refused, match="409"):
        client.transport(client, 1).send(b"x")
    assert client.run(["sync", 0]).values == [None]


def test_a_wrong_offset_and_a_missing_upgrade(client):
    client.reconnect(Posts)
    client.run()
    with pytest.raises(Refused, match=r"409 .*offset 0"):
        client.request("POST", f"{client.path}/batches?connection=2&offset=0", b"x")
    with pytest.raises(Refused, match=r"426 .*Upgrade: tensorwire"):
        client.request("GET", f"{client.path}/stream?connection=3")


@pytest.mark.parametrize("cut", [2, 20, -18, -1], ids=["length", "header", "piece's length", "piece"])
def test_a_truncated_batch_has_not_run(client, put, spec, cut):
    client.run(put(0, 1))
    batch = client.batch([[ADD, 2, 0, 1], 0, ["get", 3, 2]], [[1, spec(2)]], [struct.pack("<2q", 10, 20)])
    client.link.send(batch[:cut])
    client.reconnect()
    client.link.send(batch)
    assert numbers(client.reply().values[0]) == [11, 21]


BYTE = [[1, ["int8", [1], "cpu", "NCHW"]]]
UNREADABLE = {
    "not a frame": (b"GET /", "protocol .*0x47"),
    "cut msgpack": (frame(pack([2, 1, [0], []])[:-1]), "protocol .*not valid msgpack"),
    "not a batch": (frame(pack({"number": 2})), r"protocol a batch is \[number"),
    "wrong number": (frame(pack([5, 1, [0], []])), "protocol .*number 2, not 5"),
    "bad spec": (frame(pack([2, 1, [0], [[1, ["object", [1], "cpu", "NCHW"]]]])), "invalid_type .*'object'"),
    "long piece": (frame(pack([2, 1, [0], BYTE])) + frame(b"123"), "protocol .*2 bytes longer"),
    "long header": (struct.pack(">BI", 0xC6, (16 << 20) + 1), "limit_exceeded .*16.0 MiB"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_batch_gets_an_error_frame_and_loses_nothing(client, put, name):
    data, pattern = UNREADABLE[name]
    client.run(put(0, 4))
    client.link.send(data)
    client.sent = 2
    with pytest.raises(Refused, match=pattern):
        client.reply()
    client.sent = 1
    client.reconnect()
    assert numbers(client.run(["get", 2, 0]).values[0]) == [4]


def test_cancel(client, put):
    client.request("POST", f"{client.path}/cancel", json.dumps({"through": 3}))
    reply = client.run(put(0, 4), [ADD, 1, 0, 0], ["write", 0, ADD, 2, 0, [1]], 0, ["get", 3, 2])
    assert (reply.failed, reply.results[0][0][1]) == (None, "cancelled")
    (failure, _), (_, old) = client.run(["get", 4, 1], ["get", 5, 2]).results
    assert (failure[:2], numbers(old)) == ([1, "cancelled"], [4])


def test_a_closed_session_is_lost(server):
    client = Client("127.0.0.1", server.port, Stream)
    client.close()
    with pytest.raises(Refused, match="404 session_lost"):
        client.request("POST", f"{client.path}/heartbeat")
