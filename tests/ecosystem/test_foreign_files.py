"""Checkpoints in shards, pickled ones, and files of ours that another tool has edited."""

import json
import warnings

import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorwire as tw
from tensorwire import tree

pytestmark = pytest.mark.usefixtures("session")
INDEX = "model.safetensors.index.json"


def listed(value):
    return tree.map_leaves(lambda leaf: leaf.tolist() if hasattr(leaf, "tolist") else leaf, value)


def write_index(folder, homes):
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 0}, "weight_map": homes}, indent=2))


def write_shards(folder, seed=0):
    rng = np.random.default_rng(seed)
    arrays = {f"layers.{n}.w": rng.normal(size=rng.integers(0, 4, n % 3)) * np.ones(1) for n in range(9)}
    homes = {
        name: f"model-0000{n % 3 + 1}-of-00003.safetensors" for n, name in enumerate(rng.permutation(list(arrays)))
    }
    for shard in set(homes.values()):
        safetensors.numpy.save_file({name: x for name, x in arrays.items() if homes[name] == shard}, folder / shard)
    write_index(folder, homes)
    return arrays, homes


@pytest.mark.parametrize("seed", range(3))
def test_shards_load_by_index_or_folder(seed, other, tmp_path):
    arrays, _ = write_shards(tmp_path, seed)
    for path in tmp_path, tmp_path / INDEX:
        found = tw.load(path, device=other)
        assert (listed(found), {x.place for x in found.values()}) == (listed(arrays), {other})


def test_a_cache_of_links_loads(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    arrays, _ = write_shards(blobs)
    for n, file in enumerate(list(blobs.iterdir())):
        (snapshot / file.name).symlink_to(f"../../blobs/{n}")
        file.rename(blobs / str(n))
    assert listed(tw.load(snapshot)) == listed(tw.load(snapshot / INDEX)) == listed(arrays)


@pytest.mark.parametrize(
    "shard", ["../x.safetensors", "a/../../x.safetensors", "..\\x.safetensors", "{}/x.safetensors"]
)
def test_a_shard_outside_the_folder_is_refused(shard, tmp_path):
    tw.save(tmp_path / "x.safetensors", {"w": np.ones(1)})
    (tmp_path / "model" / "a").mkdir(parents=True)
    write_index(tmp_path / "model", {"w": shard.format(tmp_path)})
    with pytest.raises(tw.InvalidArgumentError, match="outside"):
        tw.load(tmp_path / "model")


def test_an_incomplete_checkpoint_is_refused_before_any_upload(session, tmp_path):
    _, homes = write_shards(tmp_path)
    shard = tmp_path / homes["layers.0.w"]
    write_index(tmp_path, homes | {"bias": shard.name})
    with pytest.raises(tw.InvalidArgumentError, match=r"'bias'.*does not hold"):
        tw.load(tmp_path)
    shard.write_bytes(shard.read_bytes()[:20])
    with pytest.raises(tw.InvalidArgumentError, match=f"{shard.name}.*truncated"):
        tw.load(tmp_path)
    shard.unlink()
    with pytest.raises(tw.InvalidArgumentError, match=f"{shard.name}.*missing"):
        tw.load(tmp_path)
    assert session.stats().tensors == 0


def test_shards_that_we_saved_lose_nothing(tmp_path):
    w = np.ones(1)
    tw.save(tmp_path / "1.safetensors", {"a": w, "tied": w, "step": 3, "b": 9 * w})
    tw.save(tmp_path / "2.safetensors", {"b": 2 * w, "unlisted": 3 * w})
    write_index(tmp_path, {"b": "2.safetensors", "a": "1.safetensors", "tied": "1.safetensors"})
    found = tw.load(tmp_path)
    assert listed(found) == {"a": [1], "tied": [1], "b": [2], "unlisted": [3], "step": 3}
    assert found["a"] is found["tied"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no .safetensors"),
        (["a.safetensors", "b.safetensors"], "name the file"),
        (["model.safetensors", INDEX], "name the file"),
        (["model-00001-of-00002.safetensors"], "no index"),
        ([INDEX], "weight_map"),
    ],
)
def test_a_folder_must_hold_one_checkpoint(names, message, tmp_path):
    for name in names:
        (tmp_path / name).write_text("{}")
    with pytest.raises(tw.InvalidArgumentError, match=message):
        tw.load(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickled_checkpoint_is_refused_by_name(zipped, tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": {"w": "pytorch_model.bin"}}))
    for path in tmp_path, tmp_path / "pytorch_model.bin", tmp_path / "index.json":
        with pytest.raises(tw.InvalidArgumentError, match=r"pytorch_model\.bin is a pickle.*PyTorch"):
            tw.load(path)


def test_a_header_whose_length_looks_like_a_pickle(tmp_path):
    (tmp_path / "x.safetensors").write_bytes((0x280).to_bytes(8, "little") + b"{}".ljust(0x280))
    assert tw.load(tmp_path / "x.safetensors") == {}


@pytest.fixture(params=[".npz", ".safetensors"])
def edited(request, tmp_path):
    """Save a value, let the format's own library change its tensors, and load it. Also gives the warnings."""
    path = tmp_path / f"x{request.param}"

    def run(value, change):
        tw.save(path, value)
        if request.param == ".npz":
            with np.load(path) as archive:
                arrays = dict(archive)
            kept = {name: arrays.pop(name) for name in list(arrays) if name == "__tensorwire__"}
            change(arrays)
            np.savez(path, **arrays, **kept)
        else:
            with safetensors.safe_open(path, "np") as file:
                arrays, metadata = safetensors.numpy.load_file(path), file.metadata()
            change(arrays)
            safetensors.numpy.save_file(arrays, path, metadata)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = tw.load(path)
        assert all(warning.filename == __file__ for warning in caught)
        return found, " ".join(str(warning.message) for warning in caught)

    return run


def checkpoint():
    return {"model": {"w": np.array([1]), "b": np.array([2])}, "past": [np.array([3]), np.array([4])], "step": 5}


def test_an_added_tensor_joins_the_outer_dict(edited):
    found, said = edited(checkpoint(), lambda arrays: arrays.update({"model.lora": np.array([6])}))
    assert (listed(found), said) == (listed(checkpoint()) | {"model.lora": [6]}, "")


def test_a_renamed_tensor_is_reported(edited):
    found, said = edited(checkpoint(), lambda arrays: arrays.update(bias=arrays.pop("model.b")))
    assert listed(found) == {"model": {"w": [1]}, "past": [[3], [4]], "step": 5, "bias": [2]}
    assert "'model.b'" in said


def test_a_gap_in_a_list_gives_dotted_names(edited):
    found, said = edited(checkpoint(), lambda arrays: arrays.pop("past.0"))
    assert listed(found) == {"model.w": [1], "model.b": [2], "past.1": [4], "step": 5}
    assert "'past.0'" in said and "dotted" in said


def test_a_tie_that_was_given_other_data_comes_apart(edited):
    w = np.array([1])
    found, _ = edited({"a": w, "b": w, "c": w}, lambda arrays: arrays.update(b=np.array([2])))
    assert listed(found) == {"a": [1], "b": [2], "c": [1]} and found["a"] is found["c"]


def test_an_image_of_another_rank_still_loads(edited):
    found, _ = edited(
        [tw.asarray(np.ones((1, 1, 1, 2)), layout="NHWC")], lambda arrays: arrays.update({"0": np.ones(2)})
    )
    assert listed(found) == [[1, 1]]


@pytest.mark.parametrize("seed", range(25))
def test_no_edit_loses_anything_in_silence(seed, edited):
    rng = np.random.default_rng(seed)
    value = [checkpoint(), list(checkpoint().values()), {"step": 5, "w": np.array([1])}][seed % 3]
    before, after = {}, {}

    def change(arrays):
        before.update(arrays)
        for n in range(rng.integers(1, 4)):
            old = arrays.pop(rng.choice(sorted(arrays))) if arrays and rng.random() < 0.5 else np.array([10 + n])
            if rng.random() < 0.7:
                arrays[str(rng.choice(["step", "model", "past.2", "new", "0", "model.w"]))] = old
        after.update(arrays)

    found, said = edited(value, change)
    leaves = tree.flatten(found)[0]
    assert sorted(x.item() for x in leaves if isinstance(x, tw.Tensor)) == sorted(x.item() for x in after.values())
    assert [x for x in leaves if not isinstance(x, tw.Tensor)] == [5]
    assert said or before.keys() <= after.keys()
