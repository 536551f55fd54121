"""The server's log: a line for each session event and failure, and none for an op."""

import json
import logging
import re
import sys
from datetime import datetime

import httpx
import pytest

import tensorwire as tw
from servers import serve
from tensorwire_server import logs

FORGED = "x\n2030-01-01T00:00:00.000+00:00 INFO forged\r\x1b[2J\u2028\x85"


def work(server):
    with tw.connect(server.url) as session:
        x = tw.ones(4)
        for _ in range(300):
            x += 1
        assert x.numpy().tolist() == [301] * 4
        with pytest.raises(IndexError):
            x[tw.asarray([7])], tw.synchronize()
    for path in "/healthz", "/metrics", "/v1/status", "/":
        httpx.get(server.url + path).raise_for_status()
    # Whether the socket or the request to close arrives first decides if there is a line for the former.
    start, *lines = [line for line in server.log().splitlines() if "disconnected" not in line]
    assert "kernels on " in start
    return session.id, lines


def test_text(place):
    with serve(places=place) as server:
        id, lines = work(server)
        events = [
            "INFO session {}: opened by 'default' from ",
            "WARNING session {}: .*index 7",
            "INFO session {}: closed",
        ]
        assert len(lines) == len(events), lines
        for line, event in zip(lines, events):
            time, rest = line.split(" ", 1)
            assert datetime.fromisoformat(time).tzinfo and re.match(event.format(id), rest)

        httpx.post(f"{server.url}/v1/sessions", json={"label": FORGED}).raise_for_status()
        (line,) = [line for line in server.log().splitlines() if "forged" in line]
        assert "opened by" in line and line.isprintable()


def test_json(place):
    with serve(places=place, env={"TENSORWIRE_LOG_FORMAT": "json"}) as server:
        id, lines = work(server)
    records = list(map(json.loads, lines))
    assert [record["level"] for record in records] == ["info", "warning", "info"]
    assert all((record["session"], record["user"]) == (id, "default") for record in records)
    assert "index 7" in records[1]["message"] and datetime.fromisoformat(records[1]["time"]).tzinfo


def test_no_token_is_logged(team):
    token = team.add("vision")
    team.connect(token).close()
    team.get("/v1/status", token + "typo")
    assert "opened by 'vision'" in team.server.log() and token not in team.server.log()


@pytest.mark.parametrize("as_json", [False, True])
def test_any_message_and_its_traceback_take_one_line(as_json):
    try:
        raise ValueError(FORGED)
    except ValueError:
        record = logging.LogRecord("tensorwire", logging.ERROR, "", 0, "%s", (FORGED + "\ud800",), sys.exc_info())
    line = logs._Formatter(as_json).format(record)
    assert line.isprintable() and "Traceback" in line
    assert json.loads(line)["message"].startswith(FORGED) if as_json else "x\\n2030" in line
