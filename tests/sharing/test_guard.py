"""Tokens, Origin and Host."""

import contextlib
import re
import traceback

import httpx
import pytest
from fastapi.routing import iter_route_contexts

import tensorwire as tw
from servers import serve
from sharing.members import Member, command, refusal
from tensorwire_server.http.app import create_app

TOKEN = "one-users-secret"
OPEN = {"/", "/healthz", "/readyz", "/docs", "/openapi.json", "/v2/health/live", "/v2/health/ready"}
UPGRADE = {"Connection": "Upgrade", "Upgrade": "tensorwire"}


@pytest.fixture(scope="module")
def single_server(place):
    with serve("--token", TOKEN, "--log-format", "json", places=place) as running:
        yield running


@pytest.fixture(params=["--token", "--users"])
def guarded(request):
    """A server that needs a token, and someone who has one."""
    if request.param == "--users":
        team = request.getfixturevalue("team")
        yield team.server, team.add("vision")
        return
    server = request.getfixturevalue("single_server")
    with contextlib.ExitStack() as cleanup:
        yield server, Member(server.url, TOKEN, cleanup)


@pytest.fixture(scope="module")
def routes():
    """From the application itself, so that a route left out of the OpenAPI document is walked too."""
    app = create_app(service=None, authenticate=None, origins=[])
    return [(method, route.path) for route in iter_route_contexts(app.routes) for method in route.methods or ["GET"]]


def test_every_route_refuses_a_missing_or_wrong_token(guarded, routes):
    server, member = guarded
    session, token = member.open("batches"), member.token
    private = [(method, path) for method, path in routes if path not in OPEN and not path.startswith("/static")]
    assert {("GET", "/metrics"), ("GET", "/v1/sessions/{session}/stream"), ("PUT", "/v1/programs/{name}")} < {*private}
    wrong = ["Bearer", "Bearer wrong", f"Bearer {token[:-1]}", f"Bearer {token}x", f"Basic {token}", b"Bearer \xff"]
    with httpx.Client(base_url=server.url) as http:
        for method, template in [*private, ("GET", "/unknown"), ("GET", "/healthz/"), ("OPTIONS", "/v1/info")]:
            path = re.sub("{.*?}", "add", template.replace("/v1/sessions/{session}", session))
            for headers in {}, *({"Authorization": value} for value in wrong):
                upgrade = UPGRADE if path.endswith("stream") else {}
                reply = http.request(method, path, params={"connection": 1, "token": token}, headers=headers | upgrade)
                assert reply.status_code == 401, (method, path, headers)
                assert path.startswith("/v2") or method == "HEAD" or refusal(reply) == (401, "unauthenticated")
                assert reply.headers["www-authenticate"] == "Bearer"
                assert token[:-1] not in reply.text
        assert http.get("/static/%2E%2E/v1/info").status_code == 404
    assert member.http.get(f"{session}/stream?connection=1", headers=UPGRADE).status_code == 101
    assert member.http.delete(session).status_code == 204


def test_probes_and_pages_need_no_token(guarded, routes):
    server, _ = guarded
    for path in OPEN & {path for _, path in routes}:
        assert httpx.get(server.url + path).status_code == 200, path
    assert httpx.get(f"{server.url}/healthz").json() == httpx.get(f"{server.url}/readyz").json() == {"status": "ok"}


def test_a_token_as_it_is_pasted(guarded, monkeypatch):
    server, member = guarded
    assert httpx.get(f"{server.url}/v1/info", headers={"authorization": f"bearer  {member.token}"}).status_code == 200
    monkeypatch.setenv("TENSORWIRE_TOKEN", f" {member.token}\r\n")
    with tw.connect(server.url):
        assert tw.asarray(3).item() == 3


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_tokens_are_in_no_log_repr_or_error(guarded, transport, caplog):
    server, member = guarded
    token, shown = member.token, []
    caplog.set_level("DEBUG")
    session = member.connect(transport)
    x = tw.arange(3)
    mistakes = [
        (tw.AuthenticationError, lambda: tw.connect(server.url, token + "x", transport)),
        (tw.AuthenticationError, lambda: tw.connect(server.url, None, transport)),
        (tw.InvalidArgumentError, lambda: tw.connect(server.url, token + "\nx")),
        (tw.InvalidArgumentError, lambda: tw.connect(server.url.replace("//", f"//me:{token}@"))),
        (tw.InvalidArgumentError, lambda: tw.connect(f"{server.url}/?token={token}")),
        (tw.InvalidIndexError, lambda: x[x + 9].numpy()),
    ]
    for kind, mistake in mistakes:
        with pytest.raises(kind) as caught:
            mistake()
        shown += traceback.format_exception(caught.value)
    shown += [repr(session), repr(x), repr(session.stats()), caplog.text]
    shown += [member.http.get(path).text for path in ("/v1/info", "/v1/status", "/metrics", f"/x?token={token}")]
    assert session.id in server.log()
    assert [text for text in [*shown, server.log()] if token in text] == []


@pytest.mark.parametrize(
    "arguments",
    [
        ("serve", "--port", 0, "--token", TOKEN + "é"),
        ("serve", "--port", 0, "--token", TOKEN, "--lease", "soon"),
        ("status", "URL", "--token", TOKEN + "x"),
    ],
)
def test_commands_do_not_repeat_a_token(single_server, arguments):
    done = command(*[single_server.url if word == "URL" else word for word in arguments])
    assert done.returncode == 1
    assert done.stderr.startswith("tensorwire: ")
    assert TOKEN not in done.stdout + done.stderr


def check_origins(http, port):
    foreign = ["https://example.com", "null", "", "http://[", f"http://example.com:{port}", "http://127.0.0.1"]
    for origin in [*foreign, f"http://127.0.0.1:{port + 1}", f"http://127.0.0.1.example.com:{port}"]:
        for method, path in ("POST", "/v1/sessions"), ("OPTIONS", "/v1/sessions"), ("GET", "/healthz"):
            reply = http.request(method, path, headers={"Origin": origin})
            assert refusal(reply) == (403, "forbidden"), origin
            assert "access-control-allow-origin" not in reply.headers
    assert http.get("/v1/info", headers={"Origin": f"http://127.0.0.1:{port}"}).status_code == 200


def test_a_foreign_origin_is_refused_even_with_a_token(guarded):
    server, member = guarded
    check_origins(member.http, server.port)
    session = member.open("batches")
    upgrade = member.http.get(f"{session}/stream?connection=1", headers={**UPGRADE, "Origin": "https://example.com"})
    assert refusal(upgrade) == (403, "forbidden")


def test_any_host_will_do_with_a_token(guarded):
    headers = {"Host": "gpu.example.com", "Origin": "https://gpu.example.com"}
    assert guarded[1].http.get("/v1/info", headers=headers).status_code == 200


def test_without_a_token_only_this_machines_names_are_answered(server):
    with httpx.Client(base_url=server.url) as http:
        check_origins(http, server.port)
        for host in "localhost", "LOCALHOST.:9000", "127.0.0.1:9000", "[::1]:7470":
            assert http.get("/v1/info", headers={"Host": host}).status_code == 200, host
        for host in "example.com", "localhost.example.com", "127.0.0.1.example.com:7470", "[::1", "":
            for origin in {}, {"Origin": f"http://{host}"}:
                assert refusal(http.get("/v1/info", headers={"Host": host, **origin})) == (403, "forbidden"), host
