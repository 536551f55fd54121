"""Tensors that a REST session keeps: uploads, ops, copies, downloads and .npy files."""

import io
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from rest.api import JSON, NPY, Api, assert_holds, decode, refusal
from sample_arrays import DTYPES, NUMPY_DTYPES, sample
from servers import serve

GRID = np.arange(12).reshape(3, 4)
RAGGED = [np.arange(n * (n + 1), dtype="float32").reshape(n, n + 1) for n in range(4)]
SPARSE = {"rows": [0, 4, 7], "value": GRID, "height": 10}


def npy(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def test_upload_describe_download_and_free(kept, place):
    x = kept.upload(GRID)
    path = f"/tensors/{x['id']}"
    assert x == {"id": x["id"], "dtype": "int64", "shape": [3, 4], "place": place, "layout": "NCHW"}
    assert kept.call("GET", path) == x
    assert kept.download(x).items() >= x.items()
    assert_holds(kept.download(x), GRID)
    assert kept.held() == GRID.nbytes
    assert kept.send("DELETE", path).status_code == 204
    assert kept.held() == 0
    for method, suffix in ("GET", ""), ("GET", "/data"), ("DELETE", ""):
        assert refusal(kept.send(method, path + suffix)).startswith("404 not_found")


def test_an_op_keeps_its_outputs_alone_and_changes_no_input(kept):
    x, step = kept.upload(GRID), kept.upload(2)
    y = kept.op("add", x, GRID)
    assert "data" not in y
    assert kept.held() == 2 * GRID.nbytes + 8
    assert_holds(kept.download(kept.op("increment", y, value=step)), GRID * 2 + 2)
    assert_holds(kept.download(kept.op("setitem", x, 0, index=["..."])), GRID * 0)
    assert_holds(kept.download(x), GRID)
    assert_holds(kept.download(y), GRID * 2)


def test_a_view_outlives_its_base(kept):
    x = kept.upload(GRID)
    view = kept.op("permute_dims", x, axes=[1, 0])
    kept.call("DELETE", f"/tensors/{x['id']}")
    assert_holds(kept.download(view), GRID.T)


@pytest.mark.parametrize("blocking", [True, False])
def test_copy_to_and_back_keeps_every_dtype(kept, place, other, blocking):
    for dtype in DTYPES:
        for array in sample((1, 2, 2, 3), dtype), sample((), dtype), sample((0,), dtype):
            x = kept.upload({**kept.inline(array), "layout": "NHWC"})
            there = kept.call("POST", f"/tensors/{x['id']}/copy_to", {"place": str(other), "blocking": blocking})
            kept.call("DELETE", f"/tensors/{x['id']}")
            back = kept.call("POST", f"/tensors/{there['id']}/copy_to", {"place": str(place)})
            assert (there["place"], back["place"], back["layout"]) == (other, place, "NHWC")
            assert_holds(kept.download(back), array)


def test_inline_inputs_go_to_the_place_of_a_kept_one(kept, other):
    x = kept.call("POST", f"/tensors?place={other}", [1, 2])
    assert x["place"] == kept.op("add", [10, 20], x)["place"] == other


def test_a_place_that_is_asked_for_is_never_ignored(kept, place, other):
    x = kept.upload(GRID)
    replies = [
        kept.send("POST", "/ops/negative", {"inputs": [x], "place": str(other)}),
        kept.send("POST", f"/tensors?place={other}", {"items": [x]}),
        kept.send("POST", "/ops/add", {"inputs": [x, kept.op("copy_to", x, place=str(other))]}),
    ]
    for message in map(refusal, replies):
        assert all(part in message for part in ("400", place, other, "copy_to"))


def test_a_tensor_array(kept, other):
    first = kept.upload(RAGGED[1])
    array = kept.upload({"items": [RAGGED[0], first, *RAGGED[2:]]})
    copy = kept.call("POST", f"/tensors/{kept.op('assign', array)['id']}/copy_to", {"place": str(other)})
    kept.call("DELETE", f"/tensors/{array['id']}")
    assert_holds(kept.download(first), RAGGED[1])
    assert [item["place"] for item in kept.call("GET", f"/tensors/{copy['id']}")["items"]] == [other] * 4
    for item, expected in zip(kept.download(copy)["items"], RAGGED, strict=True):
        assert_holds(item, expected)
    assert kept.download(kept.upload({"items": []}))["items"] == []


def test_selected_rows(kept, other):
    sparse = kept.upload(SPARSE)
    copy = kept.download(kept.op("copy_to", sparse, place=str(other)))
    assert (copy["height"], copy["rows"]["place"], copy["value"]["place"]) == (10, other, other)
    assert_holds(copy["rows"], [0, 4, 7])
    assert_holds(copy["value"], GRID)
    for value in sparse, copy:
        kept.call("DELETE", f"/tensors/{value['id']}")
    assert kept.held() == 0


@pytest.mark.parametrize("value", [GRID, {"items": RAGGED}, SPARSE], ids=["tensor", "array", "rows"])
def test_a_download_can_be_sent_anywhere_but_its_id_only_to_its_session(api, kept, value):
    described = kept.upload(value)
    downloaded, second = kept.download(described), api.open()
    second.upload({"items": [[0], [0]]})
    again = second.download(second.upload(downloaded))
    assert {**again, "id": None} == {**downloaded, "id": None} == {**api.op("assign", downloaded), "id": None}
    assert refusal(second.send("GET", f"/tensors/{described['id']}")).startswith("404 not_found")
    second.call("DELETE", "")


def test_requests_at_once_share_a_session(kept):
    x = kept.upload(GRID)
    with ThreadPoolExecutor(4) as pool:
        for n, product in enumerate(pool.map(lambda n: kept.download(kept.op("multiply", x, n)), range(24))):
            assert_holds(product, GRID * n)


def test_open_renew_and_close(api):
    opened = api.call("POST", "/sessions", {"protocol": 1, "label": "vision"})
    assert opened.items() >= api.call("GET", "/info").items()
    session = Api(api.client, api.media_type, f"/v1/sessions/{opened['id']}")
    assert session.call("POST", "/heartbeat") == {"busy": False, "connected": True}
    session.call("DELETE", "")
    for method, path in ("DELETE", ""), ("POST", "/heartbeat"), ("POST", "/ops/zeros"), ("GET", "/tensors/t0"):
        assert refusal(session.send(method, path)).startswith("404 session_lost")


def test_an_upload_may_take_longer_than_the_lease():
    def slowly(data):
        for start in range(0, len(data), 4):
            time.sleep(3 / len(data) * 4)
            yield data[start : start + 4]

    with serve("--lease", 2) as server, httpx.Client(base_url=server.url, timeout=60, trust_env=False) as http:
        kept = Api(http, JSON).open()
        reply = http.post(f"{kept.prefix}/tensors", content=slowly(npy(GRID)))
        assert_holds(kept.download(reply.raise_for_status().json()), GRID)


def test_a_session_is_for_rest_or_for_batches(api, kept, session):
    assert '"batches"' in refusal(kept.send("POST", "/batches?connection=1"))
    assert '"rest"' in refusal(api.send("POST", f"/sessions/{session.id}/tensors", [1]))


@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=str)
def test_npy_files_in_any_order(http, other, dtype):
    session = f"/v1/sessions/{http.post('/v1/sessions').json()['id']}"
    cube = sample((2, 3, 4), dtype)
    for array in cube, np.asfortranarray(cube), cube.T.astype(dtype.newbyteorder()), cube[0, 0, 0, ...], cube[:, :0]:
        x = http.post(f"{session}/tensors?place={other}", content=npy(array), headers={"content-type": NPY}).json()
        reply = http.get(f"{session}/tensors/{x['id']}/data", headers={"accept": NPY})
        assert (x["place"], reply.headers["content-type"]) == (other, NPY)
        np.testing.assert_array_equal(np.load(io.BytesIO(reply.content)), array.astype(dtype), strict=True)
    http.delete(session)


@pytest.mark.parametrize(
    ("media_type", "version"),
    [("application/octet-stream", (1, 0)), ("application/x-www-form-urlencoded", (2, 0)), (NPY, (3, 0))],
)
def test_an_npy_file_of_any_version_is_known_by_its_content(kept, http, media_type, version):
    reply = http.post(f"{kept.prefix}/tensors", content=npy(GRID, version), headers={"content-type": media_type})
    assert_holds(kept.download(decode(reply)), GRID)


def test_a_tensor_too_large_for_json_goes_as_npy_or_msgpack(kept, http):
    array = np.random.default_rng(0).integers(0, 256, (3000, 3001), "uint8")
    x = http.post(f"{kept.prefix}/tensors", content=iter([npy(array)]), headers={"content-type": NPY}).json()
    path = f"{kept.prefix}/tensors/{kept.op('permute_dims', x, axes=[1, 0])['id']}/data"
    assert NPY in refusal(http.get(path))
    assert_holds(decode(http.get(path, headers={"accept": "application/msgpack"})), array.T)
    assert np.array_equal(np.load(io.BytesIO(http.get(path, headers={"accept": NPY}).content)), array.T)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (npy(GRID)[:-1], "96 bytes, not 95"),
        (npy(GRID) + b"\n", "96 bytes, not 97"),
        (npy(GRID)[:40], "not a usable .npy file"),
        (npy(GRID).replace(b"(3, 4)", b"(-3,4)"), "negative"),
        (npy(GRID).replace(b"(3, 4)", b"(3, 4("), "not a usable .npy file"),
        (npy(np.array([None])), "dtype object"),
        (npy(np.array(["text"])), "dtype <U4"),
        (b"", "not a usable .npy file"),
    ],
    ids=["short", "long", "cut header", "negative", "bad header", "object", "text", "empty"],
)
def test_a_bad_npy_file(kept, http, body, message):
    found = refusal(http.post(f"{kept.prefix}/tensors", content=body, headers={"content-type": NPY}))
    assert found.startswith("400") and message in found
    assert kept.held() == 0


@pytest.mark.parametrize("value", [{"dtype": "bfloat16", "data": [1]}, SPARSE])
def test_what_an_npy_file_cannot_hold(kept, http, value):
    reply = http.get(f"{kept.prefix}/tensors/{kept.upload(value)['id']}/data", headers={"accept": NPY})
    assert refusal(reply).startswith("400 invalid_type")
