"""A request that is at fault gets a 4xx that names the cause, and leaves its session as it was."""

import random
import re
import socket

import msgpack
import pytest

from rest.api import JSON, MSGPACK, Api, assert_holds, decode, refusal

BAD_OPS = [
    ("matmult", [], {}, "404 not_found: .*'matmult'; did you mean matmul"),
    ("add", [{"id": "absent"}, 1], {}, "404 not_found: .*'absent'"),
    ("add", [[1]], {}, "400 invalid_argument: add: takes 2 inputs, not 1"),
    ("add", [[1, 2], [1, 2, 3]], {}, r"400 invalid_argument: add: .*\(2,\).*\(3,\)"),
    ("add", [[1], "one"], {}, "400 invalid_argument: inputs.1: expected a tensor"),
    ("add", [[1], None], {}, "400 invalid_argument: inputs.1"),
    ("add", [{"dtype": "uint8", "data": [1]}, 256], {}, "400 out_of_range: .*256.*uint8"),
    ("add", [{"items": [[1]]}, 1], {}, "400 invalid_type: .*TensorArray"),
    ("sum", [[1]], {"axes": 0}, "400 invalid_argument: .*'axes'; it takes axis"),
    ("sum", [[1]], {"axis": 1}, "400 invalid_axis"),
    ("sum", [[1]], {"axis": "0"}, "400 invalid_type: sum: axis"),
    ("reshape", [[1]], {}, "400 invalid_argument: .*shape is required"),
    ("take", [[1], [5]], {}, "400 invalid_index: .*5"),
    ("inv", [[[0.0]]], {}, "422 linalg: inv"),
    ("zeros", [], {"shape": [-2]}, "400 invalid_argument: .*negative"),
    ("ones", [], {"shape": [1 << 50]}, "413 out_of_memory"),
    ("zeros", [], {"shape": [1], "place": "tpu"}, "400 invalid_argument: .*'tpu' is not a place"),
    ("copy_to", [[1]], {"place": "CUDA:63"}, "400 invalid_argument: .*no place gpu:63.*cpu:1"),
    ("copy_to", [{"items": []}], {"place": "gpu:63"}, "400 invalid_argument: .*no place gpu:63"),
    ("increment", [[1]], {"value": 0.5}, "400 invalid_argument: .*fractional"),
    ("increment", [[1]], {"value": {"id": 5}}, "400 invalid_argument: .*id: .*string"),
]
BAD_VALUES = [
    ({"dtype": "object", "data": [1]}, "400 invalid_type: dtype 'object' .*float32"),
    ({"shape": [-1], "data": [1]}, "400 invalid_argument: .*shape.0: .*0"),
    ({"shape": [2, 2], "data": [1, 2, 3]}, r"400 invalid_argument: .*\[2, 2\].*\[3\]"),
    ({"shape": [3, 2], "data": [[1, 2, 3], [4, 5, 6]]}, r"400 invalid_argument: .*\[3, 2\].*\[2, 3\]"),
    ({"shape": [0, 3], "data": [[], []]}, r"400 invalid_argument: .*\[0, 3\].*\[2, 0\]"),
    ({"shape": [1] * 65, "data": [1]}, "400 invalid_argument: .*64"),
    ({"shape": [1]}, "400 invalid_argument: .*data: Field required"),
    ({"data": [1], "device": "cpu"}, "400 invalid_argument: .*device"),
    ({"data": [1], "place": "gpu:63"}, "400 invalid_argument: .*no place gpu:63"),
    ({"data": [1], "layout": "CHW"}, "400 invalid_argument: 'CHW' is not a layout"),
    ({"dtype": "uint8", "data": [1, -1]}, "400 out_of_range: -1 does not fit uint8"),
    ({"dtype": "int32", "data": [1.5]}, "400 invalid_argument: 1.5 is not an integer"),
    ({"dtype": "int32", "data": ["NaN"]}, "400 invalid_argument: nan is not an integer"),
    ([1 << 63], f"400 out_of_range: {1 << 63} does not fit int64"),
    ([[1, 2], [3]], "400 invalid_argument: .*regular"),
    (["1"], "400 invalid_type: .*numbers, not '1'"),
    ([1, None], "400 invalid_type: .*numbers, not None"),
    ({"items": [[1], {"items": []}]}, "400 invalid_argument: .*items.1: expected a tensor"),
    ({"rows": [3], "value": [[1]], "height": 3}, "400 invalid_index: row 3 .*height 3"),
    ({"rows": [0, 1], "value": [[1]], "height": 3}, "400 invalid_argument: there are 2 rows"),
]


def assert_refused(kept, requests):
    x = kept.upload([1.0, 2.0])
    for path, body, pattern in requests:
        assert re.match(pattern, found := refusal(kept.send("POST", path.format(x["id"]), body))), found
    assert kept.held() == 16
    assert_holds(kept.download(kept.op("add", x, x)), [2.0, 4.0])


def test_bad_ops(api, kept):
    requests = [(f"/ops/{op}", {"inputs": inputs, "attrs": attrs}, pattern) for op, inputs, attrs, pattern in BAD_OPS]
    assert_refused(kept, requests)
    for path, body, pattern in requests:
        assert re.match(pattern, refusal(api.send("POST", path, body)))


def test_bad_values(kept):
    assert_refused(kept, [("/tensors", value, pattern) for value, pattern in BAD_VALUES])
    as_inputs = [{"inputs": [[1], value]} for value, _ in BAD_VALUES]
    assert {kept.send("POST", "/ops/add", body).status_code for body in as_inputs} == {400}
    assert kept.held() == 32


def test_bad_copies(kept):
    assert_refused(
        kept,
        [
            ("/tensors/{}/copy_to", {}, "400 invalid_argument: place: Field required"),
            ("/tensors/{}/copy_to", {"place": "GPU:63"}, "400 invalid_argument: .*no place gpu:63.*cpu:1"),
            ("/tensors/{}/copy_to", {"place": "cpu", "blocking": "no"}, "400 invalid_argument: blocking"),
            ("/tensors/absent/copy_to", {"place": "cpu"}, "404 not_found: .*'absent'"),
        ],
    )


def test_bad_raw_data(http):
    kept = Api(http, MSGPACK).open()
    assert_refused(
        kept,
        [
            ("/tensors", {"dtype": "float32", "shape": [2], "data": bytes(7)}, "400 .*takes 8 bytes, not 7"),
            ("/tensors", {"dtype": ">f4", "shape": [2], "data": bytes(9)}, "400 .*takes 8 bytes, not 9"),
            ("/tensors", {"dtype": "float32", "shape": [1 << 40], "data": b""}, "400 .*bytes, not 0"),
            ("/tensors", {"dtype": "float32", "data": bytes(8)}, "400 .*needs a dtype and a shape"),
        ],
    )
    kept.call("DELETE", "")


@pytest.mark.parametrize(
    ("media_type", "body", "pattern"),
    [
        (JSON, b'{"inputs": [[1], ', "400 protocol: .*not valid JSON"),
        (JSON, b"{'inputs': []}", "400 protocol: .*double quotes"),
        (JSON, b"\x80", "400 protocol: .*not valid JSON"),
        (JSON, b"[1, 2]", "400 invalid_argument: the body"),
        (JSON, b'{"input": []}', "400 invalid_argument: input: "),
        (JSON, b'{"inputs": [{"id": "\\ud800"}]}', "404 not_found"),
        (JSON, b'{"inputs": [[1], 1%s]}' % (b"0" * 30), "400 out_of_range"),
        (JSON, b'{"inputs": [[0.5, 1%s]]}' % (b"0" * 400), "400 out_of_range"),
        (JSON, b"[" * 500_000, "413 limit_exceeded: .*nested"),
        (MSGPACK, msgpack.packb({"inputs": [[1], 1]})[:-1], "400 protocol: .*not valid msgpack"),
        (MSGPACK, b'{"inputs": []}', "400 protocol: .*not valid msgpack"),
        (MSGPACK, msgpack.packb({"inputs": [msgpack.ExtType(1, b"")]}), "400 invalid_type"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_body_that_cannot_be_read(http, media_type, body, pattern):
    assert re.match(pattern, refusal(http.post("/v1/ops/add", content=body, headers={"content-type": media_type})))


def test_a_body_that_stops_short_stores_nothing(server, kept):
    with socket.create_connection(("127.0.0.1", server.port), 60) as sock:
        head = f"POST {kept.prefix}/tensors HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n"
        sock.sendall(head.encode() + b"[1, 2]")
        sock.shutdown(socket.SHUT_WR)
        assert not sock.recv(100).startswith((b"HTTP/1.1 2", b"HTTP/1.1 5"))
    assert_refused(kept, [])


def test_limits_on_a_body_and_a_reply(http):
    assert re.match("413 limit_exceeded: .*32.0 MiB", refusal(http.post("/v1/ops/add", content=bytes(33 << 20))))
    many_empty_lists = {"attrs": {"shape": [10**9, 0]}}
    assert refusal(http.post("/v1/ops/zeros", json=many_empty_lists)).startswith("413 limit_exceeded")


def test_a_wrong_route_or_method(api):
    assert re.match("404 not_found: .*/v1/absent", refusal(api.send("GET", "/absent")))
    reply = api.send("GET", "/ops/add")
    assert (refusal(reply)[:3], reply.headers["allow"]) == ("405", "POST")


def test_another_protocol_version_names_both(api, http):
    replies = (
        api.send("POST", "/sessions", {"protocol": 99}),
        http.get("/v1/info", headers={"tensorwire-protocol": "99"}),
    )
    for reply in replies:
        assert re.match("400 protocol: .*version '?99.*version 1", refusal(reply))


INPUTS = [
    *(0, -1, 2.5, True, "NaN", (1 << 64) - 1, [1, 0], [], [[1.0, 2], [3, 4]], [True, False], {"items": [[1]]}),
    *({"dtype": name, "data": [[1, 2], [3, 5]]} for name in ("complex64", "bfloat16", "uint8")),
    {"shape": [1, 1, 2, 2], "data": [1.0, 2, 3, 4]},
    {"shape": [0, 2], "data": []},
]
ATTRIBUTES = [
    *(None, 0, 1, -1, 2, 1.5, True, 1 << 63, "NaN", "float32", "cpu:1", "ij->i"),
    *([], [0], [1, 1], [[0, 1, 0]], [None], ["operand"], {}, {"data": [1, 2]}, {"value": [1], "dtype": None}),
]


def test_no_mix_of_arguments_is_the_servers_fault(api):
    draw = random.Random(api.media_type)
    for op in api.call("GET", "/ops")["ops"]:
        for _ in range(3):
            count = draw.randint(op["min_inputs"], min(op["max_inputs"], op["min_inputs"] + 2))
            given = [key for key, attr in op["attrs"].items() if attr["required"] or draw.random() < 0.4]
            body = {"inputs": draw.choices(INPUTS, k=count), "attrs": {key: draw.choice(ATTRIBUTES) for key in given}}
            reply = api.send("POST", f"/ops/{op['name']}", body)
            assert reply.is_success or reply.is_client_error, (op["name"], body, decode(reply))
