"""The users of a test's server, and what they do."""

import contextlib
import itertools
import subprocess
import time

import httpx

import tensorwire as tw
from servers import COMMAND, clean_environment
from tensorwire_server import users_file
from tensorwire_shared import wire

MIB = 1 << 20


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def command(*arguments, **variables):
    arguments = [*COMMAND, *map(str, arguments)]
    return subprocess.run(arguments, capture_output=True, text=True, env=clean_environment(**variables), timeout=120)


def refusal(reply):
    return reply.status_code, reply.json()["error"]["code"]


class Member:
    def __init__(self, url, token, cleanup):
        self.url, self.token, self._cleanup = url, token, cleanup
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.http = cleanup.enter_context(httpx.Client(base_url=url, headers=headers, timeout=60))

    def connect(self, transport="stream"):
        session = tw.connect(self.url, self.token, transport)
        self._cleanup.callback(_close, session)
        return session

    def open(self, mode="rest"):
        """The path of a new session."""
        return "/v1/sessions/" + self.http.post("/v1/sessions", json={"mode": mode}).raise_for_status().json()["id"]

    def status(self):
        return self.http.get("/v1/status").raise_for_status().json()

    def used(self, place, whose="your_used"):
        return next(entry[whose] for entry in self.status()["places"] if entry["place"] == place)


def _close(session):
    with contextlib.suppress(tw.AuthenticationError):  # the test revoked it
        session.close()


class Batches:
    """A session that takes any bytes as its batches, each lot on a new connection."""

    def __init__(self, member):
        self._http, self.path, self._connections = member.http, member.open("batches"), itertools.count(1)

    def send(self, data, last=1):
        """The replies up to that of batch `last`. An error frame raises."""
        query = {"connection": next(self._connections), "offset": 0, "until": last}
        pending = bytearray()

        def receive(target):
            nonlocal data
            while not pending:
                pending.extend(self._http.post(f"{self.path}/batches", params=query, content=data).content)
                query["offset"], data = query["offset"] + len(data), b""
            count = min(len(target), len(pending))
            target[:count] = pending[:count]
            del pending[:count]
            return count

        reader, replies = wire.FrameReader(receive), []
        while not replies or replies[-1][0] < last:
            replies.append(reader.header())
        return replies


def batch(number, *instructions, acknowledged=0, uploads=()):
    return wire.frame(wire.pack((number, acknowledged, instructions, uploads)))


class Team:
    def __init__(self, server, path, cleanup):
        self.server, self.path, self._cleanup = server, path, cleanup

    def add(self, name, *memory, admin=False):
        return self.holding(users_file.add(self.path, name, memory, admin))

    def remove(self, name):
        users_file.revoke(self.path, name)

    def holding(self, token):
        return Member(self.server.url, token, self._cleanup)
