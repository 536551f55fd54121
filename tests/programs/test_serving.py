"""Saved programs over plain HTTP."""

import subprocess
from pathlib import Path

import httpx
import msgpack
import numpy as np
import pytest

import tensorwire as tw
from servers import COMMAND, clean_environment, serve
from tensorwire.static import data, program_guard

VERSION_1 = Path(__file__).with_name("version-1.twp")
REQUEST = {"feed": {"x": [[-1, 0]], "n": 3}, "fetch": ["y", "calls"]}


@pytest.fixture
def http(server):
    with httpx.Client(base_url=f"{server.url}/v1/programs") as client:
        client.put("/model", content=VERSION_1.read_bytes()).raise_for_status()
        yield client
        client.delete("/model")


def values(reply):
    assert reply.status_code == 200, reply.text
    return {name: np.ravel(output["data"]).tolist() for name, output in reply.json()["outputs"].items()}


def test_store_describe_run_and_remove(http):
    described = http.get("/model").json()
    assert described["inputs"] == {"x": {"dtype": "float32", "shape": [None, 2]}, "n": {"dtype": "int64", "shape": []}}
    assert described["outputs"]["y"] == {"dtype": "float32", "shape": [None, 2]}
    for _ in range(2):  # a run keeps nothing, not even its writes
        assert values(http.post("/model/run", json=REQUEST)) == {"y": [4, 20], "calls": [8]}
    assert http.delete("/model").status_code == 204
    assert http.get("/model").status_code == http.post("/model/run", json=REQUEST).status_code == 404


def test_every_output_by_default_and_on_the_place_asked_for(http, other):
    replies = [http.post("/model/run", json={"feed": REQUEST["feed"], "place": str(other)}) for _ in range(2)]
    first, second = (reply.json()["outputs"] for reply in replies)
    assert set(first) == {"y", "calls", "sparse", "array", "noise"}
    assert (first["y"]["place"], first["sparse"]["height"]) == (str(other), 3)
    assert first["array"]["items"][0]["data"] == [2**64 - 1]
    assert first["noise"]["data"] != second["noise"]["data"]


def test_msgpack(http):
    x = {"dtype": "float32", "shape": [1, 2], "data": np.array([-1, 0], "<f4").tobytes()}
    body = msgpack.packb({"feed": {"x": x, "n": 3}, "fetch": ["y"]})
    reply = http.post("/model/run", content=body, headers={"Content-Type": "application/msgpack"})
    assert np.frombuffer(msgpack.unpackb(reply.content)["outputs"]["y"]["data"], "<f4").tolist() == [4, 20]


def test_structured_feeds(http, program, tmp_path):
    with program_guard(program):
        sparse = data("sparse", (3, 1), "float32", kind=tw.SelectedRows)
        array = data("array", [(None,), ()], "float32", kind=tw.TensorArray)
        program.output("y", sparse.to_dense() * tw.sum(array[0]) + array[1])
    program.save(tmp_path / "p.twp")
    http.put("/model", content=(tmp_path / "p.twp").read_bytes()).raise_for_status()
    feed = {"sparse": {"rows": [2, 2], "value": [[1], [2]], "height": 3}, "array": {"items": [[1, 1], {"data": 0.5}]}}
    assert values(http.post("/model/run", json={"feed": feed})) == {"y": [0.5, 0.5, 6.5]}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"feed": {"n": 1}}, "'x' is missing"),
        ({"feed": {"x": [[1, 2, 3]], "n": 1}}, "'x' must have the shape"),
        ({"feed": {"x": [[1, 2]], "n": 1.5}}, "'n'"),
        ({"feed": {"z": 1}}, "no input 'z'"),
        ({"fetch": ["z"]}, "no output 'z'"),
        ({**REQUEST, "place": "gpu:63"}, "gpu:63"),
    ],
)
def test_a_wrong_request_names_the_cause(http, body, message):
    reply = http.post("/model/run", json=body)
    assert reply.is_client_error and message in reply.json()["error"]["message"]


def test_a_bad_file_is_refused_and_replaces_nothing(http):
    whole = VERSION_1.read_bytes()
    newer = msgpack.packb({**msgpack.unpackb(whole), "version": 3})
    for content, message in (whole[:-5], "truncated"), (b"hello", "not a Tensorwire program"), (newer, "newer"):
        reply = http.put("/model", content=content)
        assert reply.status_code == 400 and message in reply.json()["error"]["message"]
    assert values(http.post("/model/run", json=REQUEST))["y"] == [4, 20]


def test_a_changed_byte_is_never_the_servers_fault(http):
    whole, rng = VERSION_1.read_bytes(), np.random.default_rng(1)
    for position in rng.integers(len(whole), size=150):
        reply = http.put("/model", content=whole[:position] + rng.bytes(1) + whole[position + 1 :])
        assert reply.status_code < 500, position


def test_a_program_given_on_the_command_line(place):
    with serve("--program", f"model={VERSION_1}", places=str(place)) as server:
        url = f"{server.url}/v1/programs/model"
        assert values(httpx.post(f"{url}/run", json=REQUEST))["y"] == [4, 20]
        assert httpx.delete(url).status_code == httpx.put(url, content=VERSION_1.read_bytes()).status_code == 403


def test_the_server_does_not_start_with_a_bad_program(tmp_path):
    (tmp_path / "cut.twp").write_bytes(VERSION_1.read_bytes()[:100])
    command = [*COMMAND, "serve", "--port", "0", "--places", "cpu", "--program", "model=cut.twp"]
    run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=clean_environment(), timeout=60)
    assert run.returncode and "cut.twp is truncated" in run.stderr and "Traceback" not in run.stderr
