"""One op with no session, the two formats, and the routes that describe the server."""

import json

import msgpack
import numpy as np
import pytest

import tensorwire as tw
from rest.api import JSON, MSGPACK, array_of, assert_holds, decode
from sample_arrays import DTYPES, sample

GRID = np.arange(6.0).reshape(2, 3)
REQUEST = {"inputs": [[1, 2], 10]}


def extremes(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        return np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    info = tw.finfo(dtype)
    reals = [info.max, info.min, info.smallest_normal, 0.1, -0.0, np.nan, np.inf, -np.inf]
    return np.array(list(map(complex, reals, reversed(reals))) if dtype.kind == "c" else reals).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_comes_back_bit_for_bit(api, dtype):
    for array in extremes(dtype), *(sample(shape, dtype) for shape in [(), (0,), (2, 0, 3), (2,), (3, 2)]):
        assert_holds(api.op("assign", array), array)


def test_a_reply_describes_its_tensor_and_keeps_nothing(api, place):
    before = len(api.call("GET", "/status")["sessions"])
    output = api.op("matmul", GRID, GRID.T)
    assert_holds(output, GRID @ GRID.T)
    del output["data"]
    assert output == {"dtype": "float64", "shape": [2, 2], "place": place, "layout": "NCHW"}
    assert len(api.call("GET", "/status")["sessions"]) <= before


@pytest.mark.parametrize(
    ("name", "inputs", "attrs", "expected"),
    [
        ("add", [GRID.astype("float32"), 0.5], {}, GRID.astype("float32") + 0.5),
        ("subtract", [10, GRID.astype("int8")], {}, 10 - GRID.astype("int8")),
        ("add", [1, 2], {}, 3),
        ("sum", [3.5], {}, 3.5),
        ("where", [[True, False], 1, 2.5], {}, [1, 2.5]),
        ("sum", [GRID], {"axis": -1, "keepdims": True}, [[3.0], [12.0]]),
        ("sum", [GRID], {"axis": [0, 1], "dtype": "int16", "keepdims": None}, np.int16(15)),
        ("concat", [[1], [2, 3], [4]], {}, [1, 2, 3, 4]),
        ("getitem", [GRID, [2, 0]], {"index": [[None, None, -1], "operand", None]}, GRID[::-1, [2, 0], None]),
        ("setitem", [[1, 2, 3], 9], {"index": ["...", -1]}, [1, 2, 9]),
        ("zeros", [], {"shape": 2, "dtype": "uint8"}, np.zeros(2, "uint8")),
        ("full", [], {"shape": [1], "fill_value": "-Infinity"}, [-np.inf]),
        ("full", [], {"shape": [], "fill_value": [1, "Infinity"]}, complex(1, np.inf)),
        ("full", [], {"shape": [1], "fill_value": {"value": 3, "dtype": "int8"}}, np.int8([3])),
        ("vector_norm", [[3.0, -4.0]], {"ord": "Infinity"}, 4.0),
        ("increment", [np.int8([1])], {"value": 2.0}, np.int8([3])),
        ("increment", [[1.0]], {"value": {"data": 2.5}}, [3.5]),
    ],
)
def test_inputs_and_attributes(api, name, inputs, attrs, expected):
    assert_holds(api.op(name, *inputs, **attrs), expected)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([True, False], [True, False]),
        ([[1], [True]], [[1], [1]]),
        ([1, 2.5], [1, 2.5]),
        ([], np.zeros(0)),
        ({"shape": [2, 3], "data": [0.0, 1, 2, 3, 4, 5]}, GRID),
        ({"shape": [], "data": [7]}, 7),
        ({"shape": [2, 0, 3], "data": []}, np.zeros((2, 0, 3))),
        ({"dtype": "int32", "data": [1.0, 2e3]}, np.int32([1, 2000])),
        ({"dtype": "bool", "data": [0, 1]}, [False, True]),
        ({"dtype": "complex64", "data": [[1, 2], [3, 4]]}, np.complex64([1 + 2j, 3 + 4j])),
        ({"dtype": "complex64", "shape": [1, 2], "data": [[1, 2], [3, 4]]}, np.complex64([[1 + 2j, 3 + 4j]])),
        ({"dtype": "complex64", "shape": [2], "data": [1, 2]}, np.complex64([1, 2])),
        ({"data": [1], "id": None, "dtype": None, "shape": None, "place": None, "layout": None}, [1]),
    ],
)
def test_forms_of_a_tensor(api, given, expected):
    assert_holds(api.op("assign", given), expected)


@pytest.mark.parametrize("word", ["NaN", "nan", "Infinity", "-Infinity", "inf", "-inf", "+Inf"])
def test_a_word_is_a_number_wherever_one_can_stand(api, word):
    outputs = api.op("assign", [word]), api.op("add", [0.0], word), api.op("full", shape=[1], fill_value=word)
    for output in outputs:
        np.testing.assert_array_equal(array_of(output), [float(word)])


def test_nan_and_the_infinities_are_strings_in_json(http):
    reply = http.post("/v1/ops/divide", content='{"inputs": [[1, -1, 0, NaN, -Infinity], 0]}')
    assert decode(reply)["outputs"][0]["data"] == ["Infinity", "-Infinity", "NaN", "NaN", "-Infinity"]


def test_null_stands_for_a_field_that_is_left_out(api):
    assert api.call("POST", "/ops/add", {**REQUEST, "attrs": None}) == api.call("POST", "/ops/add", REQUEST)


@pytest.mark.parametrize("dtype", [">i2", "<i2", ">f8", ">c8", "|u1"])
def test_raw_data_has_the_byte_order_that_its_dtype_names(http, dtype):
    array = sample((2, 3), dtype)
    body = msgpack.packb({"inputs": [{"dtype": array.dtype.str, "shape": array.shape, "data": array.tobytes()}]})
    (output,) = decode(http.post("/v1/ops/assign", content=body, headers={"content-type": MSGPACK}))["outputs"]
    assert_holds(output, array.astype(array.dtype.name))


def test_an_op_with_several_outputs_and_a_size_that_depends_on_the_data(api):
    rows, columns = api.call("POST", "/ops/nonzero", {"inputs": [[[0, 1], [1, 1]]]})["outputs"]
    assert_holds(rows, [0, 1, 1])
    assert_holds(columns, [1, 0, 1])


def test_the_place_comes_from_the_request_or_else_from_an_input(api, other):
    assert api.op("add", [1], [2], place=f" {other.upper()} ")["place"] == other
    assert api.op("add", [1], {"data": [2], "place": str(other)})["place"] == other
    assert api.op("ones", shape=[1], place=str(other))["place"] == other


def test_the_layout_is_kept(api):
    assert api.op("exp", {"shape": [1, 1, 1, 1], "data": [0], "layout": "nhwc"})["layout"] == "NHWC"


def test_a_random_op_repeats_only_with_a_seed(api):
    seeded, unseeded = ([api.op("random_normal", *seed, shape=[4]) for _ in range(2)] for seed in ([7], []))
    assert seeded[0] == seeded[1]
    assert unseeded[0] != unseeded[1]


@pytest.mark.parametrize(
    ("sent", "accept", "expected"),
    [
        (None, "*/*", JSON),
        ("application/x-www-form-urlencoded", "*/*", JSON),
        ("application/json; charset=utf-8", "text/html", JSON),
        (JSON, MSGPACK, MSGPACK),
        (MSGPACK, "*/*", MSGPACK),
        ("Application/X-MsgPack", "*/*", MSGPACK),
        (MSGPACK, JSON, JSON),
        (MSGPACK, f"{MSGPACK};q=0.5, {JSON}", JSON),
        (JSON, f"{JSON}; q=0.1, {MSGPACK}; q=0.9", MSGPACK),
    ],
)
def test_the_format_of_a_reply_and_of_an_error(http, sent, accept, expected):
    body = msgpack.packb(REQUEST) if "msgpack" in str(sent).lower() else json.dumps(REQUEST)
    headers = {"accept": accept} | ({"content-type": sent} if sent else {})
    reply, refused = (http.post(f"/v1/ops/{name}", content=body, headers=headers) for name in ("add", "absent"))
    assert reply.headers["content-type"] == refused.headers["content-type"] == expected
    assert_holds(decode(reply)["outputs"][0], [11, 12])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(http, encoding):
    body = json.dumps(REQUEST, indent=2).replace("\n", "\r\n").encode(encoding)
    assert_holds(decode(http.post("/v1/ops/add", content=body))["outputs"][0], [11, 12])


def test_info(api, place, other):
    info = api.call("GET", "/info")
    assert (info["version"], info["protocol"], info["lease"]) == (tw.__version__, 1, 600)
    assert [entry["place"] for entry in info["places"]] == list(dict.fromkeys([place, "cpu", "cpu:1"]))
    assert all(entry["memory_limit"] > 0 for entry in info["places"])
    assert info["limits"]["max_rank"] == 64


def test_the_list_of_ops(api, other):
    ops = {op["name"]: op for op in api.call("GET", "/ops")["ops"]}
    assert all(op["doc"] and other in op["places"] for op in ops.values())
    assert (ops["add"]["min_inputs"], ops["add"]["max_inputs"], ops["add"]["attrs"]) == (2, 2, {})
    assert ops["reshape"]["attrs"]["shape"]["required"]
    assert ops["searchsorted"]["attrs"]["side"]["choices"] == ["left", "right"]
    step = {"kind": "SCALAR", "required": False, "default": 1, "choices": [], "variable": True}
    assert ops["increment"]["attrs"] == {"value": step}


@pytest.mark.parametrize("path", ["/healthz", "/readyz"])
def test_probes(http, path):
    assert http.get(path).json() == {"status": "ok"}
    assert http.head(path).status_code == 200
