"""`tensorwire status`, `sessions close` and `unpublish`, and what a mistake prints."""

import http.server
import json
import re
import socket
import threading

import httpx
import pytest

import certificates
import tensorwire as tw
from servers import serve
from tensorwire_server import users_file


def complaint(result):
    """The one line that a failed command printed."""
    (line,) = result.stderr.splitlines()
    assert result.returncode in (1, 2) and not result.stdout and line.startswith("tensorwire: ")
    return line.removeprefix("tensorwire: ")


def test_version_and_help(command):
    assert command("--version").stdout == f"tensorwire {tw.__version__}\n"
    assert {"serve", "status", "sessions", "token"} <= set(re.findall(r"\n  (\w+) ", command().stderr))
    closing = command("sessions", "close", "-h").stdout
    assert "TENSORWIRE_URL" in closing and closing.splitlines()[0].count("...") == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--bad"], "No such option: --bad. See `tensorwire --help`."),
        (["serve", "--prt", "1"], "(Possible options: --port). See `tensorwire serve --help`."),
        (["stat"], "Did you mean 'status'? See"),
        (["sessions", "close"], "Missing argument 'ID'. See `tensorwire sessions close --help`."),
        (["token", "list", "--users", "two\nlines"], "cannot read the users file two\\nlines"),
        (["serve", "--memory-limit", "lots"], "--memory-limit (TENSORWIRE_MEMORY_LIMIT): 'lots' is not a size"),
        (["status", "ftp://127.0.0.1"], "the URL must look like"),
    ],
)
def test_a_mistake_gets_one_clear_line(command, arguments, message):
    assert message in complaint(command(*arguments))


def test_a_port_in_use(command, server):
    assert f"127.0.0.1:{server.port}: Address already in use" in complaint(command("serve", "--port", server.port))


def test_a_bad_users_file(command, tmp_path):
    users = tmp_path / "users.toml"
    users.write_text("[users.vision\n")
    line = complaint(command("serve", "--port", 0, "--places", "cpu", "--users", users))
    assert f"{users} is not valid" in line and "line 1" in line


@pytest.mark.parametrize("chosen", ["token", "token-file", "users"])
def test_a_flag_that_gives_access_wins_over_the_variables_of_the_others(tmp_path, chosen):
    values = {"token": "plain", "token-file": tmp_path / "token", "users": tmp_path / "users.toml"}
    tokens = {"token": "plain", "token-file": "filed", "users": users_file.add(values["users"], "vision", [], False)}
    values["token-file"].write_text("filed")
    others = {f"TENSORWIRE_{name.upper().replace('-', '_')}": str(values[name]) for name in values.keys() - {chosen}}
    with serve(f"--{chosen}", values[chosen], env=others) as server:
        for name, token in tokens.items():
            response = httpx.get(f"{server.url}/v1/status", headers={"Authorization": f"Bearer {token}"})
            assert response.status_code == (200 if name == chosen else 401)


def test_two_ways_to_give_access_are_refused(command):
    assert "give only one" in complaint(command("serve", "--port", 0, "--token", "t", "--users", "users.toml"))
    assert "give only one" in complaint(command("serve", "--port", 0, TENSORWIRE_TOKEN="t", TENSORWIRE_USERS="u"))


def test_no_server_and_no_certificate_file(command, tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        assert f"cannot reach a Tensorwire server at http://{address}" in complaint(command("status", address))
        result = command("status", f"https://{address}", TENSORWIRE_CA_FILE=str(tmp_path / "ca.pem"))
        assert "cannot load TENSORWIRE_CA_FILE" in complaint(result)


def test_a_self_signed_certificate_is_met_with_advice(command, tmp_path):
    tls, ca = certificates.for_loopback(tmp_path)
    with serve(*tls) as server:
        assert "TENSORWIRE_CA_FILE" in complaint(command("status", server.url))
        assert command("status", server.url, TENSORWIRE_CA_FILE=str(ca)).returncode == 0


def test_some_other_server(command):
    class Agreeable(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b'HTTP/1.0 200 OK\r\n\r\n{"ok": true}')

        do_DELETE = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Agreeable) as other:
        threading.Thread(target=other.serve_forever, args=(0.01,), daemon=True).start()
        results = [
            command(*words, "--url", f"127.0.0.1:{other.server_port}")
            for words in (["status"], ["sessions", "close", "1"])
        ]
        other.shutdown()
    assert all("not as a Tensorwire server does" in complaint(result) for result in results)


def test_status(command, team, place):
    token = team.add("vision", "64MiB")
    with team.connect(token) as session:
        x = tw.ones(1 << 18)
        tw.publish("重み", x)
        tw.publish("wide", x)
        printed = command("status", team.server.url + "/", "--token", token).stdout
        state = json.loads(command("status", "--json", TENSORWIRE_URL=team.server.url, TENSORWIRE_TOKEN=token).stdout)
    rows = {cells[0]: cells[1:] for cells in (re.split("  +", line) for line in printed.splitlines())}
    assert rows[place][:4] == ["2.0 MiB", "1.0 GiB", "2.0 MiB", "64.0 MiB"]
    assert (rows[session.id][:2], rows[session.id][3:6]) == (["vision", "idle"], ["1", "2.0 MiB", "1"])
    assert "\nwide       vision" in printed and "\n重み       vision" in printed
    assert [(s["id"], s["bytes"]) for s in state["sessions"]] == [(session.id, 2 << 20)]
    assert "needs a token" in complaint(command("status", team.server.url))


def test_closing_sessions(command, team):
    vision, speech, ops = team.add("vision"), team.add("speech"), team.add("ops", admin=True)
    with team.connect(vision) as session:
        x = tw.ones(3)
        refused = command("sessions", "close", session.id, "--url", team.server.url, "--token", speech)
        assert "there is no session" in complaint(refused) and x.numpy().tolist() == [1, 1, 1]
        result = command("sessions", "close", "gone", f" {session.id}", "--url", team.server.url, "--token", ops)
        assert (result.returncode, result.stdout) == (1, f"closed {session.id}\n") and "'gone'" in result.stderr
        with pytest.raises(tw.SessionLostError):
            x.numpy()


def test_unpublishing_an_awkward_name(command, team):
    name, ops = "../a b?c=%2F#é", team.add("ops", admin=True)
    with team.connect(team.add("vision & co")):
        tw.publish(name, tw.ones(1))
        result = command("unpublish", name, "--user", "vision & co", "--url", team.server.url, "--token", ops)
        assert (result.stdout, tw.published()) == (f"removed {name!r}\n", [])
