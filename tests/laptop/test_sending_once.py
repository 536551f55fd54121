"""An upload over a slow link is sent once, and after that offered by its digest."""

import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorwire as tw
import tensorwire.torch
from laptop.homes import KIB, MIB, noise
from relay import UP, Relay
from servers import serve

ARRAYS = [noise(size, seed) for seed, size in enumerate([2 * MIB, 100 * KIB, MIB, 300 * KIB, 64 * KIB])]
TOTAL = sum(array.nbytes for array in ARRAYS)
OVERHEAD = 32 * KIB


def sent(relay, work):
    """Bytes up, but for those that time the link."""
    tw.current_session().uplink.is_far()
    before = relay.carried[UP]
    work()
    return relay.carried[UP] - before


def upload(arrays=ARRAYS):
    for x, array in zip([tw.asarray(array) for array in arrays], arrays):
        assert (x[::1009].tolist(), x.astype("int64").sum().item()) == (array[::1009].tolist(), array.sum())


def runs(user, work, count=2, transport="stream"):
    found = []
    for _ in range(count):
        with user.far_away(transport) as relay:
            found.append(sent(relay, work))
    return found


def test_a_second_run_sends_no_data(homes, transport):
    first, second = runs(homes.add(), upload, transport=transport)
    assert first > TOTAL and second < OVERHEAD


def test_files_and_pytorch_modules_too(homes, tmp_path):
    arrays = {f"w{n}": noise(400 * KIB, n).view(np.int32) for n in range(6)} | {"twin": noise(400 * KIB, 0)}
    safetensors.numpy.save_file(arrays, tmp_path / "w.safetensors")

    def work():
        for name, x in tw.load(tmp_path / "w.safetensors").items():
            assert np.array_equal(x[::999].numpy(), arrays[name][::999])
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(200, 600), torch.nn.Linear(600, 600))
        expected = model(torch.ones(200))
        torch.testing.assert_close(model.to("tensorwire")(torch.ones(200, device="tensorwire")).cpu(), expected)

    first, second = runs(homes.add(), work)
    assert first > 4 * MIB and second < OVERHEAD


def test_within_a_session_and_with_one_byte_changed(homes):
    array = noise(MIB)
    with homes.add().far_away() as relay:
        assert sent(relay, lambda: upload([array] * 3)) < MIB + OVERHEAD
        array[-1] ^= 1
        assert sent(relay, lambda: upload([array])) > MIB


def test_users_caches_are_separate(homes):
    runs(homes.add("vision"), upload, 1)
    with homes.add("speech").far_away() as relay:
        session = tw.current_session()
        session.uplink.is_far()
        session.channel.cached |= {bytes.fromhex(p.name)[:16] for p in homes.data.glob("users/vision/cache/*")}
        assert sent(relay, upload) > TOTAL


@pytest.mark.parametrize("damage", ["flipped", "cut", "removed"])
def test_a_damaged_entry_is_sent_again_and_mended(homes, transport, damage):
    user = homes.add()
    runs(user, upload, 1)
    with user.far_away(transport) as relay:
        tw.current_session().uplink.is_far()
        for entry in user.folder.glob("cache/*"):
            data = entry.read_bytes()
            if damage == "removed":
                entry.unlink()
            elif len(data) in (MIB, 100 * KIB):
                entry.write_bytes(data[:-1] + bytes([data[-1] ^ 1]) * (damage == "flipped"))
        count = tw.zeros(())
        count += 1
        assert sent(relay, upload) > MIB + 100 * KIB
        assert count.item() == 1
    assert runs(user, upload, 1)[0] < OVERHEAD


def test_cuts_among_offers_and_data(homes, transport):
    user = homes.add()
    runs(user, lambda: upload(ARRAYS[::2]), 1)
    with user.far_away(transport) as relay:
        tw.current_session().uplink.is_far()
        relay.cut_randomly(seed=2, count=12, longest=30 * KIB, direction=UP)
        upload()
        assert relay.cuts == 12
    assert runs(user, upload, 1)[0] < OVERHEAD


def test_the_cache_is_bounded_and_keeps_what_a_run_starts_with(homes):
    user, seeds = homes.add(disk="3MiB"), iter(range(10, 100))

    def work():
        upload([ARRAYS[0], *(noise(256 * KIB, next(seeds)) for _ in range(8))])

    assert [n // MIB for n in runs(user, work, 3)] == [4, 2, 2]
    assert sum(entry.stat().st_size for entry in user.folder.glob("cache/*")) == 3 * MIB
    assert user.listing()["used"] == 0


def test_a_cache_that_cannot_be_written_costs_nothing_else(homes):
    user = homes.add()
    user.folder.mkdir()
    (user.folder / "cache").touch()
    with user.far_away() as relay:
        assert sent(relay, lambda: upload(ARRAYS * 2)) > 2 * TOTAL


def test_nothing_is_kept_from_a_fast_link_or_with_no_cache(tmp_path, homes):
    user = homes.add()
    session = user.connect()
    session.uplink._carries_slowly = lambda bare: False  # a loaded machine's loopback can be slow
    upload()
    assert not (user.folder / "cache").exists()
    flags = "--data-dir", tmp_path, "--cache-size", 0
    with serve(*flags) as server, Relay(server.port, 0.002, 8 * MIB) as relay, tw.connect(relay.url):
        assert sent(relay, lambda: upload(ARRAYS[:1] * 2)) > 4 * MIB
    assert not list(tmp_path.glob("users/*/cache"))


def test_a_few_slow_pings_do_not_make_a_link_far(session, monkeypatch):
    seconds = iter([0.02, 0.004, 0.009, 0.0001])
    monkeypatch.setattr("tensorwire.connection.uplink._TRIAL_SECONDS", 60)
    session.uplink._ping = lambda padding: next(seconds)
    assert not session.uplink.is_far()


def test_a_large_upload_over_a_far_link_still_raises_on_its_own_line(homes):
    with homes.add("vision", "5MiB").far_away():
        array = noise(3 * MIB)
        x = tw.asarray(array)
        expected, array[:] = array.sum(), 0
        with pytest.raises(tw.OutOfMemoryError, match="upload"):
            tw.asarray(array)
        tw.ones(2)[tw.asarray([5])]
        with pytest.raises(IndexError):
            tw.asarray(array[:MIB])
        assert x.numpy().sum() == expected
