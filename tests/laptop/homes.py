"""The users of a server that has a data folder."""

import contextlib

import numpy as np

import tensorwire as tw
from relay import Relay
from sharing.members import Member, command
from tensorwire_server import users_file

KIB, MIB = 1 << 10, 1 << 20


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


class Resident(Member):
    def __init__(self, homes, name, token):
        super().__init__(homes.server.url, token, homes.cleanup)
        self.folder, self._port = homes.data / "users" / name, homes.server.port

    @contextlib.contextmanager
    def far_away(self, transport="stream", rate=8 * MIB, delay=0.002):
        """A new session behind a slow link of its own, which it gives."""
        with Relay(self._port, delay, rate) as relay, tw.connect(relay.url, self.token, transport):
            yield relay

    def files(self, *arguments, url=None):
        return command("files", *arguments, TENSORWIRE_URL=url or self.url, TENSORWIRE_TOKEN=self.token)

    def listing(self, folder=""):
        return self.http.get("/v1/files", params={"folder": folder}).raise_for_status().json()

    def names(self, folder=""):
        return [entry["name"] for entry in self.listing(folder)["entries"]]


class Homes:
    def __init__(self, server, folder, cleanup):
        self.server, self.data, self.cleanup, self._users = server, folder / "data", cleanup, folder / "users.toml"
        self.common = self.data / "common"

    def add(self, name="vision", *memory, disk=None):
        return Resident(self, name, users_file.add(self._users, name, memory, False, disk))
