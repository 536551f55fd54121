"""Memory is checked before it is allocated, for each user and each place."""

import gc

import numpy as np
import psutil
import pytest

import tensorwire as tw
from sharing.decoder_targets import saved_program
from sharing.members import MIB, Batches, batch, refusal, until
from tensorwire_shared import wire


def mebibytes(n, **options):
    x = tw.ones(n * MIB, dtype="uint8", **options)
    tw.synchronize()
    return x


TEN_TB = {
    "zeros": lambda: tw.zeros((10**6, 1_250_000)),
    "empty": lambda: tw.empty(1_250_000_000_000),
    "arange": lambda: tw.arange(1_250_000_000_000),
    "random": lambda: tw.random.normal((10**6, 1_250_000)),
    "broadcast": lambda: tw.ones((10**6, 1)) + tw.ones(1_250_000),
    "broadcast_to": lambda: tw.broadcast_to(tw.ones(1), (10**6, 1_250_000)),
    "matmul": lambda: tw.ones((10**6, 1)) @ tw.ones((1, 1_250_000)),
    "jit": lambda: tw.jit(lambda a, b: tw.exp(a * b))(tw.ones((10**6, 1)), tw.ones(1_250_000)),
    "upload": lambda: tw.asarray(np.broadcast_to(1.0, (10**6, 1_250_000))),
}


@pytest.mark.parametrize("name", TEN_TB)
def test_ten_terabytes_are_refused_and_everyone_carries_on(team, place, name):
    team.add("speech").connect()
    theirs = tw.arange(3)
    team.add("vision", "64MiB").connect()
    mine = tw.arange(4)
    with pytest.raises(tw.OutOfMemoryError, match=rf"on {place}: 9\.1 TiB asked for .* MiB is free") as caught:
        TEN_TB[name]().sum().item()
    assert isinstance(caught.value, MemoryError)
    assert (mine.sum().item(), theirs.sum().item()) == (6, 3)


def test_ten_terabytes_are_refused_over_http(team):
    request = {"attrs": {"shape": [10**6, 1_250_000], "fill_value": 0, "dtype": "float64"}}
    reply = team.add("vision", "64MiB").http.post("/v1/ops/full", json=request)
    assert refusal(reply) == (413, "out_of_memory")
    assert "9.1 TiB asked" in reply.text
    assert "64.0 MiB of your 64.0 MiB is free" in reply.text


def test_a_users_limit_spans_their_sessions_and_is_for_each_place(team, place, other):
    vision = team.add("vision", "8MiB", f"{other}=16MiB")
    first = vision.connect()
    held = [mebibytes(5), mebibytes(16, device=other)]
    vision.connect("http")
    with pytest.raises(tw.OutOfMemoryError, match=rf"on {place}: 4\.0 MiB asked .* 3\.0 MiB of your 8\.0 MiB is free"):
        mebibytes(4)
    held.append(mebibytes(3))
    with pytest.raises(tw.OutOfMemoryError, match=f"on {other}"):
        held[-1].copy_to(other).numpy()
    with team.add("speech", "8MiB").connect():
        mebibytes(8)
    first.close()
    until(lambda: vision.used(place) == 3 * MIB)
    mebibytes(5)


def test_users_together_cannot_pass_the_places_limit(team, place):
    vision, speech = team.add("vision"), team.add("speech", "1TiB")
    assert speech.status()["places"][0]["your_limit"] == 256 * MIB
    vision.connect()
    held = mebibytes(100)
    speech.connect()
    with pytest.raises(tw.OutOfMemoryError, match=r"of the place's 256\.0 MiB is free"):
        mebibytes(160)
    del held
    until(lambda: vision.used(place) == 0)
    mebibytes(160)


def test_the_default_limit_is_below_the_machines_memory(session):
    limits = [limit for place, limit in session.limits.items() if place.kind == "cpu"]
    assert 0 < sum(limits) < psutil.virtual_memory().total


def test_a_view_holds_its_whole_base_and_costs_nothing_more(team, place):
    vision = team.add("vision", "8MiB")
    with vision.connect():
        x = mebibytes(6)
        views = [x[::2], x.reshape(6, -1).T, x[:1]]
        tw.publish("corner", views[-1])
        assert vision.used(place) // MIB == 6
    vision.connect()
    with pytest.raises(tw.OutOfMemoryError):
        mebibytes(3)
    tw.publish("corner", tw.lookup("corner").copy())
    mebibytes(7)


def test_a_stored_programs_weights_count(team, place):
    vision = team.add("vision", "7MiB")
    program = saved_program(width=512)  # 2 MiB
    stored = [vision.http.put(f"/v1/programs/copy{n}", content=program) for n in range(4)]
    assert (stored[1].status_code, refusal(stored[3])) == (200, (413, "out_of_memory"))
    for name in set(vision.http.get("/v1/programs").json()["programs"]) - {"common"}:
        vision.http.delete(f"/v1/programs/{name}").raise_for_status()
    until(lambda: vision.used(place) == vision.used("cpu") == 0)


def test_a_programs_instructions_count(team):
    vision = team.add("vision", "cpu=1MiB")
    vision.connect()

    def counting(steps):
        return tw.jit(lambda x: sum(range(1, steps + 1), x))

    with pytest.raises(tw.OutOfMemoryError, match="asked for a program"):
        counting(3000)(tw.asarray(0)).item()
    short = counting(100)
    assert short(tw.asarray(0)).item() == 5050
    assert vision.used("cpu") > 10_000
    del short
    gc.collect()
    until(lambda: vision.used("cpu") == 0)


@pytest.mark.parametrize("transport", ["stream", "http"])
@pytest.mark.parametrize("size", [MIB // 2, 2 * MIB])
def test_uploads_count_whether_they_are_queued_or_sent_at_once(team, place, transport, size):
    vision, held = team.add("vision", "7MiB"), []
    vision.connect(transport)
    with pytest.raises(tw.OutOfMemoryError):
        held.extend(tw.asarray(np.full(size, n, np.uint8)) for n in range(16))
        tw.synchronize()
    assert vision.used(place) == 7 * MIB // size * size
    assert held[2].numpy().min() == 2


def test_an_upload_counts_before_its_data_arrives_and_not_after_it_is_given_up(team, place):
    vision = team.add("vision", "8MiB")
    batches = Batches(vision)
    header = batch(1, uploads=[(1, ("uint8", (6 * MIB,), str(place), "NCHW"))])
    vision.http.post(f"{batches.path}/batches?connection=1", content=header + wire.frame(bytes(10)))
    until(lambda: vision.used(place) == 6 * MIB)
    vision.http.post(f"{batches.path}/batches?connection=2")
    until(lambda: vision.used(place) == 0)


def test_a_request_body_counts(team):
    vision = team.add("vision", "4MiB")
    assert refusal(vision.http.post("/v1/ops/abs", content=b" " * 8 * MIB)) == (413, "out_of_memory")
    until(lambda: vision.used("cpu") == 0)


def test_a_reply_counts_unless_it_is_streamed(team):
    vision = team.add("vision", "4MiB")
    session, request = vision.open(), {"attrs": {"shape": [3 * MIB], "fill_value": 7, "dtype": "uint8"}}
    tensor = vision.http.post(f"{session}/ops/full", json=request).json()["outputs"][0]["id"]
    path = f"{session}/tensors/{tensor}/data"
    reply = vision.http.get(path)  # in JSON, which takes tens of bytes for each element while it is built
    assert reply.status_code == 413
    assert vision.http.get(path, headers={"Accept": "application/x-npy"}).content.endswith(b"\7" * 3 * MIB)


def test_what_was_published_or_looked_up_is_freed_with_no_garbage_collection(team, place):
    vision = team.add("vision")
    vision.connect()
    gc.disable()
    try:
        tw.publish("weights", {"w": mebibytes(1)})
        assert tw.lookup("weights")["w"][0].item() == 1
        tw.unpublish("weights")
        assert vision.used(place) == 0
    finally:
        gc.enable()


def bytes_(*shape):
    return tw.zeros(shape, dtype="uint8", device="cpu")


# In each, the operands and the result fit 16 MiB, and what NumPy holds meanwhile does not.
WORKSPACES = {
    "sort": lambda: tw.sort(bytes_(7 * MIB), descending=True),
    "inv": lambda: tw.linalg.inv(tw.eye(800, device="cpu")),
    "var": lambda: tw.var(tw.ones(MIB + MIB // 2, dtype="complex64", device="cpu")),
    "unique": lambda: tw.unique_all(bytes_(MIB))[0],
    "matmul of two dtypes": lambda: bytes_(2048, 2048) @ tw.ones(2048, device="cpu"),
    "fftn that pads one axis and crops another": lambda: tw.fft.fftn(
        tw.ones((2000, 1), dtype="complex64", device="cpu"), s=(1, 2000), axes=(0, 1)
    ),
    "index with narrow indices": lambda: bytes_(2)[bytes_(4 * MIB)],
    "take with narrow indices": lambda: tw.take(bytes_(2), bytes_(4 * MIB)),
    "take_along_axis": lambda: tw.take_along_axis(bytes_(2 * MIB, 2), bytes_(2 * MIB, 1), axis=1),
    "searchsorted of two dtypes": lambda: tw.searchsorted(bytes_(4 * MIB), tw.ones(1, device="cpu")),
    "argmax across rows": lambda: tw.argmax(tw.ones((384, 4096), dtype="complex64", device="cpu"), axis=0),
    "cumulative_sum that widens": lambda: tw.cumulative_sum(bytes_(MIB + MIB // 2)),
}


@pytest.mark.parametrize("name", WORKSPACES)
def test_a_kernels_workspace_counts(team, name):
    vision = team.add("vision", "16MiB")
    vision.connect()
    with pytest.raises(tw.OutOfMemoryError):
        WORKSPACES[name]().numpy()
    gc.collect()
    until(lambda: vision.used("cpu") == 0)


def test_running_out_in_a_write_keeps_the_old_value(team):
    team.add("vision", "8MiB").connect()
    w = mebibytes(5)
    with pytest.raises(tw.OutOfMemoryError):
        w -= tw.ones(5 * MIB, dtype="uint8")
        tw.synchronize()
    assert w.numpy().min() == 1
