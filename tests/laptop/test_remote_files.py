"""`tw.save` and `tw.load` with `remote=True`, and the parts of a file that either kind of load can pick."""

import json
import os
import random
import threading
from pathlib import PureWindowsPath

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import tensorwire as tw
from laptop.homes import KIB, MIB, noise
from relay import DOWN, UP
from released.test_stored import DATA, assert_whole
from tensorwire.torch import as_torch


@pytest.fixture
def user(homes):
    member = homes.add()
    member.connect()
    return member


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_a_checkpoint_is_the_same_wherever_it_is_written_or_read(user, homes, suffix, tmp_path):
    value = tw.load(DATA / f"checkpoint-1{suffix}")
    tw.save(f"runs/one{suffix}", value, remote=True)
    assert_whole(loaded := tw.load(f"runs/one{suffix}", remote=True))
    assert_whole(tw.load(user.folder / f"files/runs/one{suffix}"))
    tw.save(tmp_path / f"one{suffix}", loaded)
    if suffix == ".safetensors":  # a zip archive has the time in it
        assert (tmp_path / f"one{suffix}").read_bytes() == (user.folder / f"files/runs/one{suffix}").read_bytes()
    (homes.common / f"old{suffix}").symlink_to(DATA / f"checkpoint-1{suffix}")
    assert_whole(tw.load(f"common/old{suffix}", remote=True))


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors"])
def test_no_tensor_data_crosses_the_link(homes, transport, suffix, other):
    with homes.add().far_away(transport) as relay:
        x = tw.random.normal((1500, 1500))[::-1].T
        tw.save(f"x{suffix}", x if suffix == ".npy" else {"x": x, "none": tw.zeros((0, 3)), "tied": x}, remote=True)
        loaded = tw.load(f"x{suffix}", remote=True, device=other)
        if suffix != ".npy":
            assert loaded["tied"] is loaded["x"] and loaded["none"].shape == (0, 3)
            loaded = loaded["x"]
        assert loaded.place == other and tw.all(loaded.copy_to(x.place) == x)
        assert relay.carried[UP] + relay.carried[DOWN] < 32 * KIB


def test_a_model_on_the_pytorch_device_is_saved_where_it_is(homes):
    def model():
        layers = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Linear(300, 300)).to("tensorwire")
        layers[1].weight = layers[0].weight
        return layers

    user = homes.add()
    with user.far_away() as relay:
        first, second, x = model(), model(), torch.ones(300, device="tensorwire")
        optimiser = torch.optim.AdamW(first.parameters())
        first(x).sum().backward()
        optimiser.step()
        tw.synchronize()
        before = sum(relay.carried.values())
        tw.save("model.safetensors", {"model": first.state_dict(), "optimiser": optimiser.state_dict()}, remote=True)
        saved = as_torch(tw.load("model.safetensors", remote=True))
        second.load_state_dict(saved["model"])
        assert torch.equal(first(x), second(x)) and sum(relay.carried.values()) - before < 32 * KIB
        assert saved["model"]["1.weight"] is saved["model"]["0.weight"]
        assert torch.equal(saved["optimiser"]["state"][0]["exp_avg"], optimiser.state[first[0].weight]["exp_avg"])


def test_other_programs_files(user, homes):
    array = np.arange(24.0).reshape(2, 3, 4)
    np.save(homes.common / "f.npy", np.asfortranarray(array).astype(">f4"))
    np.save(homes.common / "b.npy", np.array([0, 1, 7], np.uint8).view(bool))
    np.savez_compressed(homes.common / "z.npz", a=array, n=np.int8(3))
    safetensors.torch.save_file({"q": torch.tensor([1.5, -2]).to(torch.float8_e4m3fn)}, homes.common / "q.safetensors")
    assert np.array_equal(tw.load("common/f.npy", remote=True).numpy(), array)
    assert tw.load("common/b.npy", remote=True).astype("int32").tolist() == [0, 1, 1]
    assert {k: x.tolist() for k, x in tw.load("common/z.npz", remote=True).items()} == {"a": array.tolist(), "n": 3}
    q = tw.load("common/q.safetensors", remote=True)["q"]
    assert (q.dtype, q.tolist()) == (ml_dtypes.bfloat16, [1.5, -2])


def test_shards_in_a_hugging_face_cache(user, homes, tmp_path):
    (blobs := tmp_path / "model/blobs").mkdir(parents=True)
    (snapshot := tmp_path / "model/snapshots/abc").mkdir(parents=True)
    shards = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}
    for n, (name, shard) in enumerate(shards.items()):
        safetensors.numpy.save_file({name: np.full(3, n)}, blobs / name)
        (snapshot / shard).symlink_to(f"../../blobs/{name}")
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (homes.common / "hub").symlink_to(tmp_path)
    for path in "common/hub/model/snapshots/abc", "common/hub/model/snapshots/abc/model.safetensors.index.json":
        assert {k: x.tolist() for k, x in tw.load(path, remote=True).items()} == {"a": [0] * 3, "b": [1] * 3}
    assert tw.load("common/hub/model/snapshots/abc", remote=True, name="b", index=0).item() == 1


@pytest.mark.parametrize("remote", [False, True])
def test_slices_are_numpys(user, homes, remote):
    generator = random.Random(5)

    def item(size):
        bounds = [generator.choice([None, generator.randint(-size - 2, size + 2)]) for _ in range(2)]
        step = generator.choice([None, 1, 2, -1, -3, size // 2 + 1, 10**20])
        return generator.randrange(-size, size) if generator.random() < 0.25 else slice(*bounds, step)

    for shape in (), (70_000,), (5, 9000), (3000, 7), (4, 3, 5000), (6, 5, 4):
        array = np.random.default_rng(0).random(shape)
        np.save(homes.common / "c.npy", array)
        np.save(homes.common / "f.npy", np.array(array, order="F"))
        np.savez_compressed(homes.common / "z.npz", x=array)
        safetensors.numpy.save_file({"w": np.ones(2), "x": np.asarray(array)}, homes.common / "s.safetensors")
        for _ in range(12):
            items = [item(size) for size in shape]
            cut = generator.randint(0, len(items))
            index = generator.choice([tuple(items[:cut]), (..., *items[cut:]), (None, *items)])
            for file in "c.npy", "f.npy", "z.npz", "s.safetensors":
                path, name = f"common/{file}" if remote else homes.common / file, None if ".npy" in file else "x"
                got = tw.load(path, remote=remote, name=name, index=index).numpy()
                np.testing.assert_array_equal(got, array[index], f"{file} {shape} {index}", strict=True)


def test_a_slice_of_a_file_that_is_larger_than_the_users_memory(homes):
    rows = np.lib.format.open_memmap(homes.common / "big.npy", "w+", np.float32, (1 << 20, 1 << 10))  # a hole of 4 GiB
    rows[700_000] = 7
    rows.flush()
    homes.add("vision", "32MiB").connect()
    assert tw.load("common/big.npy", remote=True, index=np.s_[699_999:700_002, ::512]).tolist() == [
        [0, 0],
        [7, 7],
        [0, 0],
    ]
    with pytest.raises(tw.OutOfMemoryError):
        tw.load("common/big.npy", remote=True)
    assert tw.current_session().stats().bytes == 0


@pytest.mark.parametrize("remote", [False, True])
def test_names_and_indices_that_are_wrong(user, tmp_path, remote):
    path = "x.npz" if remote else tmp_path / "x.npz"
    x = tw.arange(6).reshape(2, 3)
    tw.save(path, {"layers": [{"w": x}], "tied": x, "other": x + 1}, remote=remote)
    picked = tw.load(path, remote=remote, name=["tied", "other"], index=1)
    assert {k: v.tolist() for k, v in picked.items()} == {"tied": [3, 4, 5], "other": [4, 5, 6]}
    with pytest.raises(KeyError, match=r"no tensor named 'w'; it has \['layers.0.w'"):
        tw.load(path, remote=remote, name="w")
    for index in 2, (0, 0, 0), [0, 1], True, 0.5, (..., ...):
        with pytest.raises(IndexError):
            tw.load(path, remote=remote, index=index)


def test_paths_as_people_type_them(user):
    tw.save("./runs//größe 1%.npy", tw.arange(3), remote=True)
    for path in "runs/größe 1%.npy", "runs\\größe 1%.npy", PureWindowsPath("runs", "größe 1%.npy"):
        assert tw.load(path, remote=True).tolist() == [0, 1, 2]
    assert user.names("runs/") == ["größe 1%.npy"]


@pytest.mark.parametrize("path", ["../speech/files/x.npy", "/etc/x.npy", "~/x.npy", "C:\\x.npy", "common/../x.npy"])
def test_a_way_out_is_refused_by_name(user, path):
    for attempt in lambda: tw.save(path, tw.ones(1), remote=True), lambda: tw.load(path, remote=True):
        with pytest.raises(tw.ForbiddenError, match=r"x.npy' is outside your folder"):
            attempt()
    session = tw.current_session()
    ((failure, _),) = session.channel.exchange([("open", next(session.ids), path)])  # the server checks it too
    assert failure[1] == "forbidden"


def test_links_are_followed_only_in_common(user, homes, tmp_path):
    np.save(tmp_path / "secret.npy", np.ones(1))
    safetensors.numpy.save_file({"a": np.ones(1)}, tmp_path / "shard")
    user.http.put("/v1/files/m.index.json", json={"weight_map": {"a": "out/shard"}}).raise_for_status()
    (user.folder / "files/out").symlink_to(tmp_path)
    for path in "out/secret.npy", "m.index.json":
        with pytest.raises(tw.ForbiddenError, match="leads out of your folder"):
            tw.load(path, remote=True)
    with pytest.raises(tw.ForbiddenError, match="leads out of your folder"):
        tw.save("out/new.npy", tw.ones(1), remote=True)
    with pytest.raises(tw.ForbiddenError, match="read-only"):
        tw.save("common/new.npy", tw.ones(1), remote=True)
    os.mkfifo(homes.common / "pipe.npy")
    with pytest.raises(tw.ForbiddenError, match="not a regular file"):
        tw.load("common/pipe.npy", remote=True)
    assert user.names() == ["common", "m.index.json"]


def test_users_do_not_see_each_others_files(homes):
    for n, name in enumerate(["vision", "Vision", "../vision"]):
        homes.add(name).connect()
        with pytest.raises(FileNotFoundError, match=r"x.npy on the server: there is no such file") as caught:
            tw.load("x.npy", remote=True)
        assert str(homes.data) not in str(caught.value)
        tw.save("x.npy", tw.full(1, n), remote=True)
    assert len(list(homes.data.glob("users/*/files/x.npy"))) == 3


def test_a_save_that_fails_leaves_the_old_file(user):
    tw.save("x.npz", {"x": tw.ones(2)}, remote=True)
    failed = tw.ones(2)[tw.asarray([5])]
    for value, error in (failed, IndexError), (failed, IndexError), (tw.ones(2, dtype="bfloat16"), TypeError):
        with pytest.raises(error):
            tw.save("x.npz", {"x": value}, remote=True)
    with pytest.raises(tw.InvalidArgumentError, match="one of its folders is a file"):
        tw.save("x.npz/y.npy", tw.ones(1), remote=True)
    assert tw.load("x.npz", remote=True)["x"].tolist() == [1, 1] and not list(user.folder.glob("drafts/*"))


def test_damaged_files_are_named(user, homes):
    np.savez(homes.common / "x.npz", x=noise(MIB))
    data = bytearray((homes.common / "x.npz").read_bytes())
    (homes.common / "cut.npz").write_bytes(data[:5000])
    data[len(data) // 2] ^= 1
    (homes.common / "x.npz").write_bytes(data)
    torch.save({}, homes.common / "model.pt")
    for name, cause in ("x.npz", "CRC"), ("cut.npz", "not a zip"), ("model.pt", "is a pickle"):
        with pytest.raises(tw.InvalidArgumentError, match=f"^cannot load common/{name}: [^:]*{cause}"):
            tw.load(f"common/{name}", remote=True)
    assert tw.current_session().stats().bytes == 0


@pytest.mark.parametrize("remote", [False, True])
def test_a_load_is_all_of_one_version(user, tmp_path, remote):
    path, target = (
        ("x.safetensors", user.folder / "files/x.safetensors") if remote else (tmp_path / "x.safetensors",) * 2
    )
    tw.save(path, {str(n): tw.zeros(3000) for n in range(100)}, remote=remote)
    versions = [safetensors.numpy.save({str(n): np.full(3000, k + 0.0) for n in range(100)}) for k in range(2)]
    stop = threading.Event()

    def keep_replacing():
        while not stop.is_set():
            versions.reverse()
            target.with_suffix(".new").write_bytes(versions[0])
            target.with_suffix(".new").replace(target)

    writer = threading.Thread(target=keep_replacing)
    writer.start()
    try:
        for _ in range(10):
            assert tw.unique_values(tw.stack(list(tw.load(path, remote=remote).values()))).size == 1
    finally:
        stop.set()
        writer.join()


def test_without_the_flag_the_error_names_it(session, server):
    for attempt in lambda: tw.save("x.npy", tw.ones(1), remote=True), lambda: tw.load("x.npy", remote=True):
        with pytest.raises(tw.UnsupportedError, match="--data-dir"):
            attempt()
    ((failure, _),) = session.channel.exchange([("open", next(session.ids), "x.npy")])
    assert "--data-dir" in failure[2]
