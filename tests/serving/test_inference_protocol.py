"""The Open Inference Protocol, through NVIDIA's client and by hand."""

import asyncio
import json

import numpy as np
import pytest
import tritonclient.http as triton
import tritonclient.http.aio as triton_aio
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import tensorwire as tw
from serving.models import program_of
from tensorwire import static

X = np.arange(6, dtype="float32").reshape(2, 3)
GOOD = {"name": "x", "shape": [2, 3], "datatype": "FP32", "data": X.ravel().tolist()}


@pytest.fixture
def vision(team):
    member = team.add("vision")
    with member.connect():
        program = program_of(lambda x: {"twice": 2 * x, "best": tw.argmax(x, axis=1)}, x=(("batch", 3), "float32"))
        static.serve("my model", program, batch="batch")
    member.headers = {"Authorization": f"Bearer {member.token}"}
    return member


@pytest.fixture
def client(vision):
    with triton.InferenceServerClient(vision.url.removeprefix("http://")) as client:
        yield client


def given(array, binary=True):
    return [
        triton.InferInput("x", list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
    ]


def test_health_metadata_and_the_index(client, vision):
    assert client.is_server_live() and client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata(vision.headers)["extensions"]
    ready = [
        client.is_model_ready(*model, vision.headers)
        for model in [("my model", ""), ("my model", "1"), ("my model", "2"), ("no", "")]
    ]
    assert ready == [True, True, False, False]
    assert [(m["name"], m["state"]) for m in client.get_model_repository_index(vision.headers)] == [
        ("my model", "READY")
    ]
    metadata = client.get_model_metadata("my model", "1", vision.headers)
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    assert metadata["outputs"][1] == {"name": "best", "datatype": "INT64", "shape": [-1]}


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_infer(client, vision, binary, compression):
    outputs = [triton.InferRequestedOutput("best", binary), triton.InferRequestedOutput("twice", not binary)]
    for asked in outputs, None:
        options = {"request_id": "é", "headers": dict(vision.headers), "request_compression_algorithm": compression}
        reply = client.infer("my model", given(X, binary), outputs=asked, **options)
        assert (reply.as_numpy("twice").tolist(), reply.as_numpy("best").tolist()) == ((2 * X).tolist(), [2, 2])
        assert reply.get_response()["id"] == "é"


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint64", "float16", "float64"])
def test_each_datatype(client, vision, dtype):
    with vision.connect():
        static.serve("same", program_of(lambda x: x.copy(), x=(("n", "m"), dtype)))
    for array in X.astype(dtype), np.zeros((0, 2), dtype):
        found = client.infer("same", given(array), headers=dict(vision.headers)).as_numpy("y")
        assert (found.shape, found.tolist()) == (array.shape, array.tolist())


def test_the_asyncio_client(vision):
    async def call():
        async with triton_aio.InferenceServerClient(vision.url.removeprefix("http://")) as client:
            assert await client.is_model_ready("my model", headers=vision.headers)
            calls = [client.infer("my model", given(X + n), headers=dict(vision.headers)) for n in range(20)]
            return [reply.as_numpy("twice").tolist() for reply in await asyncio.gather(*calls)]

    assert asyncio.run(call()) == [(2 * (X + n)).tolist() for n in range(20)]


def test_errors_reach_the_client_as_text(client, vision, team):
    with pytest.raises(InferenceServerException, match="needs a token"):
        client.infer("my model", given(X))
    with pytest.raises(InferenceServerException, match="no program named 'my model'"):
        client.infer("my model", given(X), headers={"Authorization": f"Bearer {team.add('speech').token}"})
    with pytest.raises(InferenceServerException, match=r"must have the shape \(batch, 3\)"):
        client.infer("my model", given(X.T), headers=dict(vision.headers))
    with pytest.raises(InferenceServerException, match="classification"):
        outputs = [triton.InferRequestedOutput("twice", class_count=2)]
        client.infer("my model", given(X), outputs=outputs, headers=dict(vision.headers))


def infer(member, inputs, raw=None):
    document = json.dumps({"inputs": inputs}).encode() if inputs else b""
    headers = {} if raw is None else {"Inference-Header-Content-Length": str(len(document))}
    return member.http.post("/v2/models/my model/infer", content=document + (raw or b""), headers=headers)


def test_json_as_people_write_it_and_a_raw_body(vision):
    for change in {}, {"data": X.tolist()}, {"shape": [2.0, 3.0]}, {"datatype": "INT32"}, {"parameters": {}}:
        assert infer(vision, [GOOD | change]).json()["outputs"][0] == {
            **GOOD,
            "name": "twice",
            "data": [0, 2, 4, 6, 8, 10],
        }
    reply = infer(vision, None, X.tobytes())
    assert reply.content[int(reply.headers["inference-header-content-length"]) :].startswith((2 * X).tobytes())


BINARY = {**GOOD, "data": None, "parameters": {"binary_data_size": 24}}


@pytest.mark.parametrize(
    ("inputs", "raw", "message"),
    [
        ([GOOD | {"shape": [3, 3]}], None, "'x': the shape is"),
        ([GOOD | {"datatype": "BYTES"}], None, "the datatype is one of"),
        ([GOOD, GOOD], None, "given twice"),
        ([GOOD | {"name": "z"}], None, "no input 'z'"),
        ([GOOD | {"data": None}], None, "either data or"),
        ([BINARY], bytes(20), "takes 24 bytes, not 20"),
        ([BINARY], bytes(28), "4 bytes follow"),
    ],
)
def test_a_wrong_request_names_the_cause(vision, inputs, raw, message):
    reply = infer(vision, inputs, raw)
    assert reply.status_code == 400 and message in reply.json()["error"]
