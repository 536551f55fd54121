"""A worker's death costs its own user alone, and tells them why."""

import contextlib
import random
import threading

import psutil
import pytest

import tensorwire as tw
from servers import serve
from sharing.decoder_targets import saved_program
from sharing.members import MIB, Member, refusal, until
from workers.watching import has_ended, start_stuck, worker_of

FEED = {"feed": {"x": [[1, 2]]}}


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_a_crash_names_its_signal_and_op_and_nobody_else_notices(team, transport):
    vision, speech = team.add("vision"), team.add("speech")
    speech.connect(transport)
    kept = tw.arange(4)
    vision.connect(transport)
    lost = tw.ones(3)
    tw.publish("weights", lost)
    with pytest.raises(tw.SessionLostError, match=r"your worker process ended: .*SIGSEGV, while it ran tan"):
        tw.tan(lost).numpy()
    assert vision.http.get("/readyz").status_code == 200 and kept.sum().item() == 6

    assert tw.ones(2).sum().item() == 2
    with tw.current_session(), pytest.raises(KeyError, match=r"earlier names were lost when .*SIGSEGV"):
        tw.lookup("weights")
    assert 'tensorwire_worker_deaths_total{user="vision"} 1.0' in vision.http.get("/metrics").text
    assert "the worker of 'vision' ended: it was killed by SIGSEGV" in team.server.log()


def test_a_crash_answers_a_rest_request_and_every_other_session_of_that_user(team):
    vision, speech = team.add("vision"), team.add("speech")
    idle = vision.open()
    vision.http.put("/v1/programs/mine", content=saved_program()).raise_for_status()
    for reply in vision.http.post("/v1/ops/tan", json={"inputs": [[1.0]]}), vision.http.post(f"{idle}/heartbeat"):
        assert refusal(reply) == (404, "session_lost") and "SIGSEGV" in reply.text
    assert "SIGSEGV" in vision.http.get("/v1/programs/mine").text
    assert "SIGSEGV" not in speech.http.post(f"{idle}/heartbeat").text
    assert vision.http.post("/v1/ops/add", json={"inputs": [[1], 2]}).json()["outputs"][0]["data"] == [3]
    assert "never retrieved" not in team.server.log()


def test_common_programs_have_a_worker_of_their_own_which_comes_back(own_team):
    ops, vision = own_team.add("ops", admin=True), own_team.add("vision")
    for _ in range(2):
        assert vision.http.post("/v1/programs/common/run", json=FEED).json()["outputs"]["y"]["data"] == [[3, 5]]
        (row,) = ops.status()["workers"]
        assert row["user"] == "(everyone)"
        psutil.Process(row["pid"]).kill()
        until(lambda: not ops.status()["workers"])
    (own_team.path.parent / "common.twp").write_bytes(saved_program(3))
    reply = vision.http.post("/v1/programs/common/run", json=FEED)
    assert refusal(reply) == (503, "unavailable") and "overwritten" in reply.text


def test_no_worker_outlives_a_killed_front_process(own_team):
    start_stuck(own_team.add("vision"), "sinh")
    own_team.add("speech").open()
    workers = own_team.server.workers()
    assert len(workers) == 3
    own_team.server.process.kill()
    until(lambda: all(map(has_ended, workers)))


def test_a_worker_ignores_the_signals_that_a_supervisor_sends_to_every_process(team):
    vision = team.add("vision")
    vision.connect()
    x = tw.ones(2)
    tw.synchronize()
    worker_of(vision).terminate()
    assert x.sum().item() == 2


def test_seeded_kills_leave_other_counts_exact_and_leak_nothing(own_team):
    ops, victim, counter = own_team.add("ops", admin=True), own_team.add("vision"), own_team.add("speech")
    front, draw = psutil.Process(own_team.server.process.pid), random.Random(0)
    counter.connect()
    count, steps = tw.zeros((), "int64"), 0

    def held():
        state = ops.status()
        return (
            len(own_team.server.workers()),
            front.num_threads(),
            state["places"][0]["used"],
            state["places"][0]["overhead"],
        )

    assert count.item() == 0 and victim.status()
    before, descriptors = held(), front.num_fds()
    for _ in range(6):
        with tw.connect(victim.url, victim.token, draw.choice(["stream", "http"])), pytest.raises(tw.SessionLostError):
            x = tw.ones(draw.choice([4, 1 << 20]))
            threading.Timer(draw.uniform(0, 0.6), worker_of(victim).kill).start()
            while True:
                x = x + 1
                count += 1
                steps += 1
                x[0].item()
    assert count.item() == steps
    until(lambda: held() == before and front.num_fds() <= descriptors + 2)


def test_common_programs_that_find_no_room_to_come_back_do_so_later(tmp_path):
    (tmp_path / "model.twp").write_bytes(saved_program(1000))
    flags = "--program", f"model={tmp_path / 'model.twp'}", "--memory-limit", "64MiB"
    with serve(*flags) as server, contextlib.ExitStack() as cleanup:
        ops = Member(server.url, None, cleanup)
        ops.connect()
        ops.http.delete("/v1/worker?user=(everyone)").raise_for_status()
        ballast = tw.zeros(60 * MIB, "uint8")
        tw.synchronize()
        assert refusal(ops.http.get("/v1/programs/model")) == (413, "out_of_memory")
        del ballast
        tw.synchronize()
        assert ops.http.get("/v1/programs/model").json()["name"] == "model"
