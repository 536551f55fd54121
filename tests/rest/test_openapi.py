"""The OpenAPI document is true: its examples run, and real requests and replies fit its schemas."""

import re

import httpx
import pytest
from jsonschema import Draft202012Validator

import tensorwire as tw
from rest.api import JSON
from servers import ROOT, serve


@pytest.fixture(scope="module")
def document(http):
    return http.get("/openapi.json").json()


def operations(document):
    return {(method.upper(), path): op for path, methods in document["paths"].items() for method, op in methods.items()}


def closed(schema):
    """The schema with no room for fields that it does not list."""
    return {"additionalProperties": False, **schema}


def validator(document, schema, exact=False):
    schemas = {name: closed(found) if exact else found for name, found in document["components"]["schemas"].items()}
    return Draft202012Validator({**schema, "components": {"schemas": schemas}})


def request_schema(operation):
    return operation.get("requestBody", {}).get("content", {}).get(JSON, {}).get("schema")


def examples(document, schema):
    names = [choice["$ref"].rpartition("/")[2] for choice in schema.get("anyOf", [schema])]
    return [example for name in names for example in document["components"]["schemas"][name]["examples"]]


def assert_described(document, operation, reply):
    declared = operation["responses"].get(str(reply.status_code)) or operation["responses"]["4XX"]
    if not reply.content:
        assert "content" not in declared
        return
    media_type = reply.headers["content-type"].partition(";")[0]
    schema = declared["content"][media_type]["schema"]
    validator(document, schema, exact=True).validate(reply.json() if media_type == JSON else reply.text)


def test_every_schema_is_valid_and_every_reference_resolves(document):
    schemas = document["components"]["schemas"]
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    assert set(re.findall(r"#/components/schemas/([\w-]+)", str(document))) == set(schemas)
    ids = [operation["operationId"] for operation in operations(document).values()]
    assert len(ids) == len(set(ids))


def test_every_route_runs_its_examples_and_replies_as_described(document, http, session, tmp_path):
    with tw.static.program_guard(program := tw.static.Program()):
        program.output("y", tw.static.data("x", (None, 3), "float32") * 2)
    program.save(tmp_path / "double.twp")
    saved = (tmp_path / "double.twp").read_bytes()
    # Two carry batches, and test_protocol.py drives them. The third would end other tests' sessions.
    others = "/stream", "/batches", "/worker"
    described = {key: op for key, op in operations(document).items() if not key[1].endswith(others)}
    described = {key: op for key, op in described.items() if op.get("tags") != ["files"]}

    batches = http.post("/v1/sessions", json={"mode": "batches"}).json()["id"]
    for (method, path), operation in described.items():
        rest = http.post("/v1/sessions").json()["id"]
        http.put("/v1/programs/example", content=saved).raise_for_status()
        tw.publish("example", [])
        url = path.format(
            session=batches if path.endswith("/cancel") else rest,
            tensor=http.post(f"/v1/sessions/{rest}/tensors", json=[1.0]).json()["id"],
            version="1",
            name="add" if "/ops/" in path else "example",
        )
        schema = request_schema(operation)
        for example in examples(document, schema) if schema else [None]:
            if schema:
                validator(document, schema).validate(example)
            reply = http.request(method, url, json=example, content=saved if method == "PUT" else None)
            assert reply.is_success, (method, path, reply.text)
            assert_described(document, operation, reply)
        if "{" in path:
            refused = http.request(method, re.sub("{.*?}", "absent", path), json=example)
            assert refused.is_client_error
            assert_described(document, operation, refused)
        http.delete(f"/v1/sessions/{rest}")
    http.delete(f"/v1/sessions/{batches}")
    http.delete("/v1/programs/example")
    tw.unpublish("example")


def test_the_routes_for_files_reply_as_described(document, tmp_path):
    described = {key: op for key, op in operations(document).items() if op.get("tags") == ["files"]}
    with serve("--data-dir", tmp_path) as server, httpx.Client(base_url=server.url) as http:
        for (method, path), operation in described.items():
            http.put("/v1/files/a.txt", content=b"text").raise_for_status()
            reply = http.request(method, path.format(path="a.txt", upload="12345678"))
            assert reply.is_success, (method, path, reply.text)
            assert_described(document, operation, reply)
    assert len(described) == 5


@pytest.mark.parametrize(
    ("given", "valid"),
    [
        ({"dtype": "complex64", "shape": [], "data": [1, "NaN"], "place": "cpu", "layout": "NHWC"}, True),
        ({"data": "Infinity"}, True),
        ({"items": [[1], {"data": True}]}, True),
        ({"rows": [0], "value": {"data": [[1]]}, "height": 1}, True),
        ([[1.5]], True),
        (3, True),
        ("-Infinity", True),
        ("three", False),
        ({"dtype": "object", "data": [1]}, False),
        ({"shape": [-1], "data": [1]}, False),
        ({"shape": [1]}, False),
        ({"data": [1], "device": "cpu"}, False),
        ({"rows": [0], "value": [[1]]}, False),
    ],
)
def test_the_schema_and_the_server_agree_on_an_input(document, http, given, valid):
    operation, body = operations(document)["POST", "/v1/ops/{name}"], {"inputs": [given]}
    reply = http.post("/v1/ops/assign", json=body)
    assert validator(document, request_schema(operation)).is_valid(body) == reply.is_success == valid
    assert_described(document, operation, reply)


def test_the_manual_lists_every_route(document):
    pages = "".join((ROOT / "docs" / name).read_text() for name in ("http-api.md", "serving.md"))
    listed = re.findall(r"`([A-Z]+) (/\S*)`", " ".join(re.findall(r"^\| (`[A-Z]+ /[^|]*)", pages, re.MULTILINE)))
    assert sorted(listed) == sorted(route for route in operations(document) if "/versions/" not in route[1])
