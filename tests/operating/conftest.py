"""A team's server, the command line, and a browser that can reach only loopback."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

import tensorwire as tw
from outside import program
from servers import COMMAND, Server, clean_environment, serve
from tensorwire_server import users_file


@dataclass
class Team:
    server: Server
    users: Path

    def add(self, name, *memory, admin=False):
        return users_file.add(self.users, name, memory, admin)

    def revoke_all(self):
        self.users.write_text("format = 1\n")
        self.get("/v1/status", "nobody")  # which makes the server read the file

    def connect(self, token):
        return tw.connect(self.server.url, token)

    def get(self, path, token):
        return httpx.get(self.server.url + path, headers={"Authorization": f"Bearer {token}"}, timeout=60)


@pytest.fixture(scope="session")
def team_server(tmp_path_factory, place, other):
    users = tmp_path_factory.mktemp("team") / "users.toml"
    users.write_text("format = 1\n")
    with serve("--users", users, "--memory-limit", "1GiB", places=f"{place},{other}") as server:
        yield Team(server, users)


@pytest.fixture
def team(team_server):
    """A server with no users yet."""
    yield team_server
    team_server.revoke_all()


@pytest.fixture(scope="session")
def command():
    def run(*arguments, **variables):
        words = [*COMMAND, *map(str, arguments)]
        return subprocess.run(words, capture_output=True, text=True, env=clean_environment(**variables), timeout=120)

    return run


@pytest.fixture(scope="module")
def chromium():
    from selenium import webdriver

    binary, driver = program("chromium"), program("chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    for flag in [
        "--headless",
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--window-size=1280,1100",
        "--no-first-run",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--no-proxy-server",
    ]:
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")  # it does not start as root otherwise
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture
def page(chromium):
    from operating.browser import Page

    chromium.get_log("browser")
    page = Page(chromium)
    page.point_away()
    yield page
    chromium.execute_script("sessionStorage.clear()")
    chromium.get("about:blank")
