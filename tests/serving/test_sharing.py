"""Programs stored from the SDK, and shared."""

import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tensorwire as tw
from servers import serve
from serving.conftest import WEB_APP
from serving.models import program_of, result, run, scaling
from sharing.members import MIB, Member, Team, refusal, until
from tensorwire import static
from tensorwire_shared.specs import spec_of


def test_weights_stay_on_the_server_and_keep_their_values(team):
    vision = team.add("vision")
    with vision.connect(), tw.profile() as profile:
        weight = tw.ones(MIB)
        static.serve("sum", program_of(lambda x: x + tw.sum(weight), x=("n",)))
        weight += 1
    assert profile.bytes_up + profile.bytes_down < 1000
    assert result(run(vision, "sum", x=[1])) == [MIB + 1]
    assert vision.http.get("/v1/programs/sum").json() == {
        "name": "sum",
        "shared": False,
        "batch": None,
        "inputs": {"x": {"dtype": "float64", "shape": [None], "sizes": ["n"]}},
        "outputs": {"y": {"dtype": "float64", "shape": [None], "sizes": ["n"]}},
    }
    with vision.connect():
        static.unserve("sum")
        with pytest.raises(tw.NotFoundError):
            static.unserve("sum")
    until(lambda: vision.used("cpu") == 0)


def test_who_may_run_replace_and_remove(team):
    vision, speech, ops = team.add("vision"), team.add("speech"), team.add("ops", admin=True)

    def store(member, factor, shared):
        with member.connect():
            static.serve("m", scaling(factor), shared=shared)

    def factors():
        replies = [run(member, "m", x=[[1]]) for member in (vision, speech, ops)]
        return [result(reply)[0][0] if reply.is_success else reply.status_code for reply in replies]

    store(vision, 2, False)
    assert factors() == [2, 404, 404]
    store(vision, 3, True)
    assert factors() == [3, 3, 3] and speech.http.get("/v1/programs").json() == {"programs": ["m"]}
    assert (vision.used("cpu") >= 8000, speech.used("cpu"), len(team.server.workers())) == (True, 0, 1)
    with pytest.raises(tw.ForbiddenError, match="'vision' shares"):
        store(speech, 4, True)
    assert refusal(speech.http.delete("/v1/programs/m")) == (403, "forbidden")
    assert refusal(speech.http.put("/v1/programs/m?shared=true", content=b"")) == (403, "forbidden")
    store(speech, 5, False)
    assert factors() == [3, 5, 3]
    speech.http.delete("/v1/programs/m").raise_for_status()
    store(ops, 6, True)
    assert factors() == [6, 6, 6]
    until(lambda: vision.used("cpu") == 0)
    store(ops, 7, False)
    assert factors() == [404, 404, 7]
    store(vision, 8, True)
    for left in [8, 8, 8], [404, 404, 404]:
        ops.http.delete("/v1/programs/m").raise_for_status()
        assert factors() == left


def test_a_shared_program_goes_with_its_owner(team):
    vision, speech = team.add("vision"), team.add("speech")
    for ending in lambda: vision.http.delete("/v1/worker"), lambda: team.remove("vision"):
        with vision.connect():
            static.serve("m", scaling(2), shared=True)
        ending()
        assert refusal(run(speech, "m", x=[[1]])) == (404, "not_found")


@pytest.mark.parametrize("batch", [None, "batch"])
def test_replacing_under_load_fails_no_request(team, batch):
    vision, ops, done = team.add("vision"), team.add("ops", admin=True), threading.Event()

    def call(member):
        seen = set()
        while not done.is_set():
            (row,) = result(run(member, "m", x=[[1, 1]]))
            assert row[0] == row[1]
            seen.add(row[0])
        return seen

    with vision.connect(), ThreadPoolExecutor(4) as pool:
        static.serve("m", scaling(0), True, batch)
        calls = [pool.submit(call, member) for member in (vision, team.add("speech"), team.add("text"), ops)]
        try:
            for factor in range(1, 25):
                static.serve("m", scaling(factor), True, batch)
                assert result(run(ops, "m", x=[[1]])) == [[factor]]
            with ops.connect():
                static.serve("m", scaling(25), True, batch)
        finally:
            done.set()
        assert len(set().union(*(each.result() for each in calls))) > 3


def test_options_and_weights_outlast_a_restart(tmp_path):
    (tmp_path / "users.toml").write_text("format = 1\n")
    flags = "--users", tmp_path / "users.toml", "--data-dir", tmp_path / "data"
    with serve(*flags) as server, contextlib.ExitStack() as cleanup:
        team = Team(server, flags[1], cleanup)
        vision, token = team.add("vision"), team.add("speech").token
        vision.connect()
        static.serve("m", scaling(2), shared=True, batch="batch")
    with serve(*flags) as server, contextlib.ExitStack() as cleanup:
        speech = Member(server.url, token, cleanup)
        assert result(run(speech, "m", x=[[1, 2]])) == [[2, 4]]
        assert speech.http.get("/v1/programs/m").json()["batch"] == "batch"


def test_put_streams_over_a_gibibyte(team):
    vision, rows = team.add("vision"), 1100
    with static.program_guard(static.Program()) as program:
        program.output("y", program.region.parameter(spec_of((rows, MIB), tw.uint8))[static.data("i", (), "int64"), :2])
    saved = program.saved()
    saved.weights[0] = None
    pieces = saved.pieces(lambda _: (memoryview(bytes([n % 251]) * MIB) for n in range(rows)))
    vision.http.put("/v1/programs/large?shared=1", content=map(bytes, pieces)).raise_for_status()
    assert result(run(team.add("speech"), "large", i=1099)) == [1099 % 251] * 2
    (worker,) = team.server.workers()
    assert int(Path(f"/proc/{worker.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) < 1500 * 1024


def test_a_program_past_the_owners_limit_replaces_nothing(team, tmp_path):
    vision = team.add("vision", "8MiB")
    with vision.connect():
        static.serve("m", scaling(2))
    program_of(lambda x: x + np.ones(2 * MIB), x=(1,)).save(tmp_path / "large.twp")
    assert (
        refusal(vision.http.put("/v1/programs/m", content=(tmp_path / "large.twp").read_bytes()))[1] == "out_of_memory"
    )
    assert result(run(vision, "m", x=[[1]])) == [[2]]


def test_a_named_web_app_may_call_and_another_is_told_of_the_flag(team):
    vision = team.add("vision")
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = team.holding(None).http.options("/v1/programs/m/run", headers={"Origin": WEB_APP, **asked})
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, WEB_APP)
    for member, status in (vision, 200), (team.holding(None), 401):
        reply = member.http.get("/v1/programs", headers={"Origin": WEB_APP})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, WEB_APP)
    for method, origin in itertools.product(["GET", "OPTIONS"], [WEB_APP + ".example.org", WEB_APP + ":8443", "null"]):
        reply = vision.http.request(method, "/v1/programs", headers={"Origin": origin, **asked})
        assert reply.status_code == 403 and "--allow-origin" in reply.text
        assert "access-control-allow-origin" not in reply.headers


def test_sizes_and_axes_may_be_written_as_floats(team):
    def op(name, **attrs):
        x = {"shape": [2.0, 2.0], "data": [1, 2, 3, 4]}
        return vision.http.post(f"/v1/ops/{name}", json={"inputs": [x], "attrs": attrs})

    vision = team.add("vision")
    replies = op("sum", axis=1.0), op("reshape", shape=[-1.0]), op("getitem", index=[1.0, [0.0, 1.0, None]])
    assert [reply.json()["outputs"][0]["data"] for reply in replies] == [[3, 7], [1, 2, 3, 4], [3]]
    assert refusal(op("sum", axis=[0.5])) == (400, "invalid_type")
