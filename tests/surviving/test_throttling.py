"""A proxy that answers 429, or redirects, on each kind of request."""

import contextlib
import http.client
import itertools
import re
import select
import socket
import threading
import time
from collections import defaultdict
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import tensorwire as tw
from servers import serve
from sharing.members import until
from tensorwire.connection import outage
from tensorwire.connection.endpoint import Endpoint
from tensorwire_shared import wire

PATHS = [("sessions", "http"), ("stream", "stream"), ("stream", "auto"), ("batches", "http")]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError, http.client.HTTPException):
            super().handle()

    def log_message(self, *arguments):
        pass

    def answer(self, status, headers, body=b""):
        self.send_response_only(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def serve(self):
        proxy, kind = self.server, self.path.partition("?")[0].rpartition("/")[2]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.seen[kind].append(time.monotonic())
        if (refusal := next(proxy.refusals[kind], None)) is not None:
            return self.answer(*refusal)
        if kind == "stream":
            return self.tunnel()
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.target)) as upstream:
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            self.answer(response.status, {"Content-Type": response.getheader("Content-Type", "")}, response.read())

    do_GET = do_POST = do_DELETE = serve

    def tunnel(self):
        self.close_connection = True
        self.server.tunnels.append(self.connection)
        with socket.create_connection(("127.0.0.1", self.server.target)) as upstream:
            lines = [self.requestline, *(f"{name}: {value}" for name, value in self.headers.items()), "", ""]
            upstream.sendall("\r\n".join(lines).encode())
            while True:
                for source in select.select([upstream, self.connection], [], [])[0]:
                    self.server.flowing.wait()
                    if not (data := source.recv(1 << 16)):
                        return
                    (self.connection if source is upstream else upstream).sendall(data)


@contextlib.contextmanager
def proxy_to(server):
    """`refusals` has its own answers to each kind of request, where None lets one through. `seen` has their times."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.target, proxy.url = server.port, f"http://127.0.0.1:{proxy.server_port}"
        proxy.seen, proxy.refusals = defaultdict(list), defaultdict(lambda: iter(()))
        proxy.tunnels, proxy.flowing = [], threading.Event()
        proxy.flowing.set()
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


@pytest.fixture
def proxy(server):
    with proxy_to(server) as running:
        yield running


@pytest.fixture(scope="module")
def short_lease():
    with serve("--lease", "3") as running:
        yield running


def too_many(retry_after=None):
    return 429, {} if retry_after is None else {"Retry-After": retry_after}, b"<html>slow down</html>"


def gaps(times):
    return np.diff(times).tolist()


@pytest.mark.parametrize(("kind", "transport"), PATHS)
def test_pauses_grow_and_follow_retry_after(proxy, kind, transport):
    proxy.refusals[kind] = iter([too_many(), too_many("0"), too_many("soon"), too_many("1")])
    with tw.connect(proxy.url, transport=transport) as session:
        assert (tw.ones(3) + 1).tolist() == [2, 2, 2]
        assert session.transport == ("http" if transport == "http" else "stream")
    assert np.all(np.array(gaps(proxy.seen[kind][:5])) >= [0.05, 0.1, 0.2, 1])


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": " 7 "}, 7),
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:37 GMT", "date": "Sun, 06 Nov 1994 08:49:30 GMT"}, 7),
        ({"retry-after": "Sunday, 06-Nov-94 08:49:37 GMT", "date": "Sun Nov  6 08:49:30 1994"}, 7),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:37 GMT"}, 0),
        *[({"retry-after": text}, 0) for text in ("", "-1", "nan", "²", "Sun, 06 Nov 99999999999 08:49:37 GMT")],
    ],
)
def test_the_forms_of_retry_after(headers, seconds):
    assert Endpoint("http://127.0.0.1:1", None).refusal(429, headers, b"{}").seconds == seconds


def test_a_reconnection_waits_for_a_date(proxy):
    with tw.connect(proxy.url, transport="stream"):
        x, now = tw.ones(1), time.time()
        dates = {"Date": formatdate(now, usegmt=True), "Retry-After": formatdate(now + 1, usegmt=True)}
        proxy.refusals["stream"] = iter([(429, dates)])
        proxy.tunnels[0].shutdown(socket.SHUT_RDWR)
        assert x.item() == 1
    assert gaps(proxy.seen["stream"])[1] >= 1


def test_an_upload_of_many_requests_gets_through_a_rate_limit(proxy):
    data = np.arange(1 << 18)
    proxy.refusals["batches"] = itertools.cycle([None, too_many()])
    with tw.connect(proxy.url, transport="http"):
        np.testing.assert_array_equal(tw.asarray(data).numpy(), data)
    assert len(proxy.seen["batches"]) < 40


def test_the_servers_own_429_is_repeated_without_a_pause(proxy, monkeypatch):
    busy = wire.pack({"error": {"code": "limit_exceeded", "message": "the session is busy; send this again"}})
    proxy.refusals["batches"] = itertools.repeat((429, {"Content-Type": wire.MSGPACK}, busy), 20)
    monkeypatch.delattr(outage, "Backoff")
    with tw.connect(proxy.url, transport="http"):
        assert tw.ones(1).item() == 1


def test_opening_does_not_begin_a_pause_that_is_too_long(proxy):
    proxy.refusals["sessions"] = itertools.repeat(too_many("3600"))
    with pytest.raises(tw.UnavailableError, match=r"429 .* 3600 s"):
        tw.connect(proxy.url)
    assert len(proxy.seen["sessions"]) == 1


@pytest.mark.parametrize(("kind", "transport"), [("batches", "http"), ("stream", "stream")])
def test_a_pause_ends_with_the_sessions_patience(proxy, kind, transport):
    with tw.connect(proxy.url, transport=transport) as session:
        session.channel.patience = 0.5
        proxy.seen.clear()
        proxy.refusals[kind] = itertools.repeat(too_many("9" * 400))
        for tunnel in proxy.tunnels:
            tunnel.shutdown(socket.SHUT_RDWR)
        with pytest.raises(tw.SessionLostError, match="429"):
            tw.ones(1).item()
    assert len(proxy.seen[kind]) == 2


def test_closing_does_not_sit_out_a_pause(proxy):
    session = tw.connect(proxy.url, transport="http")
    session.channel.patience = 3600
    proxy.refusals["batches"] = itertools.repeat(too_many("3600"))
    tw.ones(1)
    until(lambda: proxy.seen["batches"])
    session.close()
    assert session.closed


def test_heartbeats_pause_and_still_keep_the_lease(short_lease):
    with proxy_to(short_lease) as proxy, tw.connect(proxy.url, transport="stream"):
        proxy.refusals["heartbeat"] = iter([too_many("3600")])
        x = tw.ones(1)
        until(lambda: len(proxy.seen["heartbeat"]) >= 3)
        assert gaps(proxy.seen["heartbeat"])[0] >= 1
        assert x.item() == 1


def test_a_silent_stream_is_kept_while_heartbeats_are_throttled(short_lease):
    with proxy_to(short_lease) as proxy, tw.connect(proxy.url, transport="stream"):
        proxy.refusals["heartbeat"] = itertools.repeat(too_many())
        proxy.flowing.clear()
        threading.Timer(1.3, proxy.flowing.set).start()
        assert tw.ones(1).item() == 1
        assert len(proxy.seen["stream"]) == 1


@pytest.mark.parametrize("status", [301, 302, 307])
@pytest.mark.parametrize(("kind", "transport"), [("sessions", "auto"), ("stream", "stream"), ("batches", "http")])
def test_a_redirect_is_named_and_not_followed(proxy, kind, transport, status):
    proxy.refusals[kind] = itertools.repeat((status, {"Location": f"{proxy.url}/login"}))
    with pytest.raises(tw.ProtocolError, match=re.escape(f"to {proxy.url}/login (status {status})")):  # noqa: SIM117
        with tw.connect(proxy.url, transport=transport):
            tw.ones(1).item()
    assert "login" not in proxy.seen


@pytest.mark.parametrize("location", ["/\x1b[2J\x9b" + "x" * 5000, "http://[/x", "x:x"], ids=["long", "url", "scheme"])
@pytest.mark.parametrize(("kind", "transport"), [("sessions", "auto"), ("stream", "stream"), ("batches", "http")])
def test_where_a_redirect_points_is_plain_and_short(proxy, kind, transport, location):
    proxy.refusals[kind] = itertools.repeat((302, {"Location": location}))
    with (
        pytest.raises(tw.ProtocolError, match="redirects to") as caught,
        tw.connect(proxy.url, transport=transport) as s,
    ):
        s.channel.patience = 1
        tw.ones(1).item()
    message = str(caught.value)
    assert message.isascii() and message.isprintable() and len(message) < 400
