"""When workers start and end, and the ways to stop a kernel that will not."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import tensorwire as tw
from servers import serve
from sharing.decoder_targets import saved_program
from sharing.members import command, refusal, until
from tensorwire_server import users_file
from workers.watching import has_ended, start_stuck, worker_of

STUCK = pytest.mark.parametrize("op", ["sinh", "cosh"], ids=["holding the lock", "without it"])


def test_a_worker_starts_on_first_use_and_ends_once_it_holds_nothing(team):
    vision = team.add("vision")
    assert vision.http.get("/v1/programs").json() == {"programs": ["common"]} and not vision.status()["workers"]
    with tw.connect(vision.url, vision.token):
        tw.publish("weights", tw.ones(3) + 1)
    vision.http.put("/v1/programs/mine", content=saved_program()).raise_for_status()
    worker, idle = worker_of(vision), team.add("speech")
    for path in "/v1/published/weights", "/v1/programs/mine":
        idle.http.post("/v1/ops/add", json={"inputs": [[1], 2]}).raise_for_status()
        until(lambda: not idle.status()["workers"])  # as long as one that holds nothing lasts
        assert not has_ended(worker)
        vision.http.delete(path).raise_for_status()
    until(lambda: has_ended(worker))
    assert vision.status()["ops"] == 2 and not vision.status()["workers"]


@STUCK
def test_others_work_beside_a_stuck_kernel_and_revoking_its_user_ends_it(team, op):
    vision, speech, ops = team.add("vision"), team.add("speech"), team.add("ops", admin=True)
    session = start_stuck(vision, op)
    worker = worker_of(vision)
    speech.connect()
    assert tw.arange(4).sum().item() == 6 and speech.http.get("/readyz").status_code == 200
    assert vision.http.post(f"{session}/heartbeat").json()["busy"]
    rows = {row["user"]: row["state"] for row in ops.status()["workers"]}
    assert (rows["vision"], rows["speech"]) == ("unresponsive" if op == "sinh" else "running", "running")
    users_file.revoke(team.path, "vision")
    until(lambda: has_ended(worker))


@STUCK
def test_closing_a_users_only_session_ends_its_kernel(team, op):
    vision, ops = team.add("vision"), team.add("ops", admin=True)
    session = start_stuck(vision, op)
    worker = worker_of(vision)
    ops.http.delete(session).raise_for_status()
    until(lambda: has_ended(worker))
    assert "closed by 'ops'" in vision.http.post(f"{session}/heartbeat").text


def test_closing_one_session_spares_the_others_until_the_worker_is_stopped_by_name(team):
    vision, speech, ops = team.add("vision"), team.add("speech"), team.add("ops", admin=True)
    vision.connect()
    kept = tw.arange(4)
    id = start_stuck(vision, "cosh").rpartition("/")[2]
    variables = {"TENSORWIRE_URL": ops.url, "TENSORWIRE_TOKEN": ops.token}
    assert "`tensorwire workers stop --user=vision` ends it" in command("sessions", "close", id, **variables).stdout
    until(lambda: [row["age"] > 4 for row in ops.status()["sessions"] if row["state"] == "closing"] == [True])
    assert kept.sum().item() == 6

    assert refusal(speech.http.delete("/v1/worker?user=vision")) == (403, "forbidden")
    assert refusal(speech.http.delete("/v1/worker")) == (404, "not_found")
    printed = command("workers", "stop", "--user=vision", **variables).stdout
    assert printed == "stopped the worker of 'vision' (sessions: 1, published: 0, programs: 0)\n"
    with pytest.raises(tw.SessionLostError, match="stopped by 'ops'"):
        kept.sum().item()
    assert not ops.status()["sessions"]


def test_shutdown_ends_a_frozen_worker_after_the_grace_period(own_team):
    vision = own_team.add("vision")
    start_stuck(vision, "sinh")
    workers = own_team.server.workers()
    own_team.server.process.terminate()
    assert own_team.server.process.wait(60) == 0 and all(map(has_ended, workers))


def test_a_name_published_while_the_last_is_removed_still_keeps_the_worker(tmp_path):
    slow_to_say_none = f"""
        import pathlib, time
        from tensorwire_server.worker import front, messages

        def tell(self, message, tell=front.Front.tell):
            if type(message) is messages.Holding and not any(message):
                pathlib.Path({str(tmp_path / "counted")!r}).touch()
                time.sleep(0.5)
            tell(self, message)

        front.Front.tell = tell
    """
    with serve(in_workers=slow_to_say_none) as server, ThreadPoolExecutor() as pool:
        with tw.connect(server.url):
            tw.publish("old", tw.ones(2))
            removal = pool.submit(httpx.delete, f"{server.url}/v1/published/old")
            until((tmp_path / "counted").exists)
            tw.publish("new", tw.ones(2))
            removal.result().raise_for_status()
        assert httpx.delete(f"{server.url}/v1/worker").json()["published"] == 1
