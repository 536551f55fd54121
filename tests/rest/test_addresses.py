"""URLs as people type them, a path prefix through nginx, and addresses where no Tensorwire server answers."""

import contextlib
import http.server
import os
import socket
import subprocess
import threading
import time
from urllib.parse import urljoin

import httpx
import numpy as np
import pytest

import tensorwire as tw
from outside import program
from tensorwire.connection.endpoint import Endpoint
from tensorwire_shared import wire
from tensorwire_shared.addresses import parse_address

CONFIGURATION = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port};
        location /team/gpü/ {{
            proxy_pass {url}/;
            proxy_http_version 1.1;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection upgrade;
        }}
        location /plain/ {{ proxy_pass {url}/; }}
    }}
}}
"""


@pytest.mark.parametrize(
    ("typed", "url", "port"),
    [
        ("box", "http://box:7470", 7470),
        ("box:81/", "http://box:81", 81),
        ("box/a/b//", "http://box:7470/a/b", 7470),
        (" HTTP://box\r\n", "http://box", 80),
        ("https://box/tw/#top", "https://box/tw", 443),
        ("[::1]", "http://[::1]:7470", 7470),
        ("http://[::1]:81/", "http://[::1]:81", 81),
        ("bücher:81/ü/%C3%BC", "http://xn--bcher-kva:81/%C3%BC/%C3%BC", 81),
    ],
)
def test_forms_of_a_url(typed, url, port):
    address = parse_address(typed)
    assert (address.url, address.port) == (url, port)


@pytest.mark.parametrize(
    "typed",
    [
        *("", "ftp://box", "box:port", "box:0", "box:99999", "::1", "a..b", "a b", "box/\x01", '"http://box"'),
        *("http://ops:hunter2@box", "box?token=hunter2"),
    ],
)
def test_what_is_not_a_url_is_refused_without_being_repeated(typed):
    with pytest.raises(ValueError, match="must look like http://host:7470") as caught:
        parse_address(typed)
    assert "hunter2" not in str(caught.value)


def test_a_proxy_that_cannot_be_used_matters_only_where_it_applies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("all_proxy", "gopher://127.0.0.1")
    monkeypatch.setenv("no_proxy", "near,next:81")
    for url in "localhost", "near", "next:81":  # making the client opens no connection
        Endpoint(url, None).http.close()
    with pytest.raises(tw.TensorwireError, match=r"proxy.*http://far:7470"):
        Endpoint("far", None).http.close()


@pytest.fixture(scope="module")
def nginx(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nginx")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (folder / "nginx.conf").write_text(CONFIGURATION.format(port=port, url=server.url), "utf-8")
    with subprocess.Popen([program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            while not (folder / "nginx.pid").exists():  # written once it listens
                assert process.poll() is None
                time.sleep(0.02)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("form", "transport"), [("{}/team/gpü", "stream"), ("http://{}/team/gp%C3%BC/", "stream"), ("{}/plain/", "http")]
)
def test_a_path_prefix(nginx, form, transport):
    array = np.arange(400_000.0)  # past nginx's limit on a body
    with tw.connect(form.format(nginx)) as session:
        assert session.transport == transport
        assert np.array_equal((tw.asarray(array) + 1).numpy(), array + 1)


def test_the_openapi_document_leads_back_through_the_prefix(nginx):
    location = f"http://{nginx}/plain/openapi.json"
    base = urljoin(location, httpx.get(location, trust_env=False).json().get("servers", [{"url": "/"}])[0]["url"])
    reply = httpx.post(f"{base.rstrip('/')}/v1/ops/add", json={"inputs": [1, 2]}, trust_env=False)
    assert reply.raise_for_status().json()["outputs"][0]["data"] == 3


def test_a_wrong_prefix_names_the_url(server):
    with pytest.raises(tw.TensorwireError, match=f"{server.url}/v1: .*/v1/v1/sessions"):
        tw.connect(f"{server.url}/v1")


@contextlib.contextmanager
def answering(status, body):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response_only(status)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as stranger:
        threading.Thread(target=stranger.handle_request, daemon=True).start()
        yield f"127.0.0.1:{stranger.server_port}"


@pytest.mark.parametrize(("status", "body"), [(200, b"<html>"), (200, b""), (204, b""), (404, b"{}"), (502, b"")])
def test_another_kind_of_server_is_named(status, body):
    with answering(status, body) as address, pytest.raises(tw.TensorwireError, match=f"{address}.*not as a Tensorwire"):
        tw.connect(address)


def test_a_server_that_never_answers_is_named(monkeypatch):
    monkeypatch.setattr(Endpoint.request, "__defaults__", (None, 0.2))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(tw.UnavailableError, match=f"{address}: timed out"):
            tw.connect(address)


def test_the_sdk_names_both_protocol_versions(server, monkeypatch):
    monkeypatch.setattr(wire, "PROTOCOL_VERSION", 99)
    with pytest.raises(tw.TensorwireError, match=r"version '?99.*version 1"):
        tw.connect(server.url)
