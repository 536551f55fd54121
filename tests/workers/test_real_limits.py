"""Limits hold for real memory, across users, and every charged byte has a row."""

import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import tensorwire as tw
from servers import serve
from sharing.decoder_targets import saved_program
from sharing.members import MIB, refusal, until
from surviving.harness import interrupted
from tensorwire_server.backends.ceiling import CEILING

ON_LINUX = pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such limit")


@ON_LINUX
def test_a_kernel_that_takes_more_than_it_reserved_fails_and_the_session_goes_on(team):
    team.add("vision", "64MiB").connect()
    kept = tw.arange(4)
    assert tw.atanh(tw.asarray(64.0)).item() == 1
    for _ in range(2):  # the second time it takes the path for small ops that have been seen
        with pytest.raises(tw.OutOfMemoryError, match="atanh"):
            tw.atanh(tw.asarray(80.0 + CEILING.allowance // MIB)).item()
    assert kept.sum().item() == 6


@ON_LINUX
def test_libraries_and_many_threads_fit_beside_the_smallest_limit(team):
    vision = team.add("vision", "8MiB")
    for _ in range(40):
        vision.connect()
        assert tw.ones(2).sum().item() == 2
    images = tw.ones((1, 4, 64, 64), "float32")
    assert tw.nn.gelu(tw.nn.conv2d(images, images[:, :, :3, :3])).max().item() == 36
    assert tw.linalg.slogdet(tw.eye(300)).logabsdet.item() == 0


@ON_LINUX
@pytest.mark.parametrize("work", [lambda x: x @ x, lambda x: tw.linalg.qr(x).R], ids=["NumPy's", "SciPy's"])
def test_many_sessions_can_call_blas_at_once_near_the_limit(team, work):
    vision, matrices = team.add("vision", "256MiB"), []
    for _ in range(24):
        vision.connect()
        matrices.append(tw.eye(200, dtype="complex128"))
    ballast = tw.ones(150 * MIB, "uint8")
    tw.synchronize()
    with ThreadPoolExecutor(len(matrices)) as pool:
        assert set(pool.map(lambda x: sum(abs(work(x)).sum().item() for _ in range(4)), matrices)) == {800}
    assert ballast[0].item() == 1


@ON_LINUX
@pytest.mark.parametrize(("first", "then"), [(8_000, 400 * MIB), (MIB, 400 * MIB), (MIB, 8_000)])
def test_what_was_freed_in_pieces_of_one_size_can_be_used_in_another(team, first, then):
    vision, kept = team.add("vision", "512MiB"), []
    for size in first, then:
        vision.connect()  # each session's thread has a heap of its own
        tw.ones(16 * MIB, "uint8")[0].item()  # once this is freed, glibc keeps smaller blocks in the heap
        one = tw.ones(min(size, MIB), "uint8")
        held = [one + one if size <= MIB else tw.ones(size, "uint8") for _ in range(400 * MIB // size)]
        tw.synchronize()
        kept += held[::20]
        del held
        tw.synchronize()


def test_tensors_too_small_to_reach_the_limit_cannot_fill_the_worker(team):
    team.add("vision", "4MiB").connect()
    one, held = tw.ones((), "uint8"), []
    with pytest.raises(tw.OutOfMemoryError, match="no room for over"):
        while len(held) < 1_000_000:
            held += [one + one for _ in range(20_000)]
            tw.synchronize()
    held.clear()
    assert (one + one).item() == 2


def test_a_reply_of_many_tiny_lists_is_charged_for_each(team):
    vision = team.add("vision", "256MiB")
    body = {"attrs": {"shape": [500_000, *[1] * 20], "dtype": "bool"}}
    assert refusal(vision.http.post("/v1/ops/zeros", json=body)) == (413, "out_of_memory")
    assert vision.used("cpu") == 0


def test_what_one_user_frees_is_there_for_another_and_workers_count(team):
    vision, speech = team.add("vision"), team.add("speech")
    speech.connect()
    theirs = tw.ones(1, "uint8")
    vision.connect()
    large = tw.zeros(900 * MIB, "uint8")
    tw.synchronize()
    (place,) = speech.status()["places"]
    assert place["overhead"] > 8 * MIB and place["free"] == place["limit"] - place["used"] - place["overhead"]

    def take(nbytes):
        return tw.zeros_like(theirs, shape=nbytes)

    with pytest.raises(tw.OutOfMemoryError, match=r"of the place's 1\.0 GiB is free"):
        take(place["free"] + MIB)[0].item()
    rest = take(place["free"] - MIB)
    assert rest[0].item() == 0
    with pytest.raises(tw.OutOfMemoryError, match="your worker process takes"):
        team.add("text").connect()
    del large
    tw.synchronize()
    assert take(900 * MIB)[0].item() == 0


def test_every_charged_byte_has_a_row(team):
    vision = team.add("vision")
    vision.http.put("/v1/programs/mine", content=saved_program(300)).raise_for_status()
    session = vision.connect()
    tw.publish("weights", tw.ones(MIB, "uint8"))

    @tw.jit
    def endless(x):
        large = tw.cumulative_sum(tw.broadcast_to(x, (5 * MIB,)))
        return tw.static.while_loop(lambda n, y: n >= 0, lambda n, y: (n + y[0], y), [x, large])[0]

    def accounted():
        state = vision.status()
        (row,) = [row for row in state["sessions"] if row["id"] == session.id]
        rows = [row, *state["published"], *state["workers"], *(p for p in state["programs"] if p["name"] == "mine")]
        total = sum((Counter(row["places"]) for row in rows), Counter())
        is_whole = total == {"cpu": state["places"][0]["your_used"]} and state["workers"][0]["bytes"] < 1024
        return row["bytes"] >= 40 * MIB and row["state"] == "busy" and is_whole

    with interrupted(accounted):
        endless(tw.ones(())).item()


def test_a_rest_session_is_never_disconnected_and_a_script_of_small_ops_is_busy(team):
    vision = team.add("vision")
    vision.open()
    vision.connect()
    one = tw.ones(())
    until(lambda: (one + one).item() and [row["state"] for row in vision.status()["sessions"]] == ["idle", "busy"])
    until(lambda: vision.status()["sessions"][0]["age"] > 6.5)  # three heartbeats
    assert [row["state"] for row in vision.status()["sessions"]] == ["idle", "idle"]


def test_a_common_program_may_take_most_of_the_place(tmp_path):
    (tmp_path / "model.twp").write_bytes(saved_program(4000))  # 122 MiB
    with serve("--program", f"model={tmp_path / 'model.twp'}", "--memory-limit", "144MiB") as server:
        reply = httpx.post(f"{server.url}/v1/programs/model/run", json={"feed": {"x": [[1] * 4000]}}, timeout=60)
        assert reply.json()["outputs"]["y"]["data"] == [[3] * 4000]


def test_a_worker_with_no_room_to_add_up_its_memory_goes_on():
    no_room = "from tensorwire_server.worker import reports; reports.survey = lambda *_: bytes(1 << 60)"
    with serve(in_workers=no_room) as server, tw.connect(server.url):
        kept = tw.arange(4)
        tw.synchronize()
        httpx.get(f"{server.url}/v1/status").raise_for_status()
        assert kept.sum().item() == 6
