"""tw.save and tw.load, against NumPy's and the safetensors library's own readers and writers."""

import collections
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import tensorwire as tw
from sample_arrays import DTYPES, NUMPY_DTYPES, assert_same, sample

pytestmark = pytest.mark.usefixtures("session")
DATA = Path(__file__).parent / "data"
ARCHIVES = [".npz", ".safetensors"]
SHAPES = [(), (0, 3), (2, 3, 4)]


def every(dtypes):
    return {f"{dtype}-{len(shape)}": sample(shape, dtype) for dtype in dtypes for shape in SHAPES}


def assert_all_same(tensors, arrays):
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        assert_same(tensors[name], array)


def assert_arrays_equal(found, expected):
    assert set(found) == set(expected)
    for name, array in expected.items():
        assert (found[name].shape, found[name].dtype) == (array.shape, array.dtype)
        assert found[name].tobytes() == array.tobytes()


VARIANTS = {
    "plain": lambda x: x,
    "fortran": lambda x: x.copy(order="F"),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "both": lambda x: x.astype(x.dtype.newbyteorder(">"), order="F"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_loads_numpys_files(variant, tmp_path):
    arrays = every(NUMPY_DTYPES) | {"large": sample((700, 500), "complex64")}
    stored = {name: VARIANTS[variant](array) for name, array in arrays.items()}
    for name, array in stored.items():
        np.save(tmp_path / "x.npy", array)
        assert_same(tw.load(tmp_path / "x.npy"), arrays[name])
    for write in np.savez, np.savez_compressed:
        write(tmp_path / "x.npz", **stored)
        assert_all_same(tw.load(tmp_path / "x.npz"), arrays)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_it_loads_each_version_of_npy(version, tmp_path):
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array(file, sample((2, 3)), version)
    assert_same(tw.load(tmp_path / "x.npy"), sample((2, 3)))


def test_it_loads_the_librarys_safetensors(any_session, other, tmp_path):
    arrays = every(set(DTYPES) - {tw.complex128}) | {"large": sample((700, 500))}
    safetensors.numpy.save_file(arrays, tmp_path / "x.safetensors", metadata={"format": "pt"})
    loaded = tw.load(tmp_path / "x.safetensors", device=other)
    assert {x.place for x in loaded.values()} == {other}
    assert_all_same(loaded, arrays)


def test_numpy_reads_our_files(any_session, tmp_path):
    arrays = every(NUMPY_DTYPES) | {"turned": sample((2100, 1100)).T}
    tensors = {name: tw.asarray(array.T).T for name, array in arrays.items()}
    for name, x in tensors.items():
        tw.save(tmp_path / "x.npy", x)
        assert_arrays_equal({name: np.load(tmp_path / "x.npy")}, {name: arrays[name]})
    tw.save(tmp_path / "x.npz", tensors)
    with np.load(tmp_path / "x.npz") as archive:
        assert_arrays_equal(archive, arrays)


def test_the_library_reads_our_safetensors(tmp_path):
    arrays = every(set(DTYPES) - {tw.complex128})
    tw.save(tmp_path / "x.safetensors", {name: tw.asarray(array) for name, array in arrays.items()})
    assert_arrays_equal(safetensors.numpy.load_file(tmp_path / "x.safetensors"), arrays)


def nested():
    """What the files in data/ hold. They stand for users' old checkpoints, so never write them again."""
    return {
        "layers": [{"w": tw.arange(6, dtype="float32").reshape(2, 3)}, (tw.asarray(True), None)],
        "image": tw.asarray(np.arange(4, dtype="uint8").reshape(1, 2, 2, 1), layout="NHWC"),
        "history": tw.TensorArray([tw.asarray([0.5]), tw.asarray([1.5, 2.5])]),
        "rows": tw.SelectedRows([3, 0], tw.asarray([[1.0], [2.0]]), 5),
        7: {"step": 12, "loss": 0.25, "name": "größe", "done": False, "empty": []},
    }


def described(value):
    if isinstance(value, tw.Tensor):
        return str(value.dtype), value.layout, value.tolist()
    if isinstance(value, tw.SelectedRows):
        return "rows", value.height, described(value.rows), described(value.value)
    if isinstance(value, dict):
        return [(key, described(item)) for key, item in value.items()]
    return type(value), list(map(described, value)) if isinstance(value, list | tuple | tw.TensorArray) else value


@pytest.mark.parametrize("suffix", ARCHIVES)
def test_nested_containers_come_back(suffix, tmp_path):
    one, path = tw.ones(1), tmp_path / f"x{suffix}"
    clashing = {"a.b": one, "a": {"b": 2 * one}, "__metadata__": 3 * one, "__tensorwire__": 4 * one, "": 5 * one}
    awkward = {"a": one, "a.npy": 2 * one, "b/": 3 * one, "../c": 4 * one, "d\\e": 5 * one}
    for value in nested(), clashing, awkward, one, [one], {}, [], 3, {1: one}, {"best": float("inf"), "seed": 1 << 70}:
        tw.save(path, value)
        assert described(tw.load(path)) == described(value)


@pytest.mark.parametrize("suffix", ARCHIVES)
def test_files_from_the_first_release_load(suffix):
    assert described(tw.load(DATA / f"nested{suffix}")) == described(nested())


def test_other_programs_see_nested_tensors_under_dotted_names():
    assert safetensors.numpy.load_file(DATA / "nested.safetensors")["layers.0.w"].tolist() == [[0, 1, 2], [3, 4, 5]]
    with np.load(DATA / "nested.npz") as archive:
        assert archive["layers.0.w"].tolist() == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize("suffix", ARCHIVES)
def test_host_arrays_load_as_tensors_and_subclasses_as_their_base(suffix, tmp_path):
    point = collections.namedtuple("Point", "x y")(np.arange(3, dtype=">i4"), np.float64(2))
    tw.save(collections.OrderedDict(point=point), str(tmp_path / f"x{suffix}"))
    expected = {"point": (tw.arange(3, dtype="int32"), tw.asarray(2.0))}
    assert described(tw.load(tmp_path / f"x{suffix}")) == described(expected)


def test_small_tensors_are_saved_in_one_round_trip(session, tmp_path):
    tw.save(tmp_path / "x.safetensors", [tw.full(3, n) for n in range(100)])
    assert session.stats().round_trips == 1


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        ("x.pt", lambda: tw.ones(2), "end its name in"),
        ("x.npy", lambda: [tw.ones(2)], "holds one tensor"),
        ("x.npy", lambda: tw.ones(2, tw.bfloat16), "save it as .safetensors"),
        ("x.npz", lambda: [tw.ones(2), tw.ones(2, tw.bfloat16)], "save it as .safetensors"),
        ("x.safetensors", lambda: tw.ones(2, tw.complex128), "save it as .npz"),
        ("x.npz", lambda: {"f": print}, "can be stored"),
        ("x.npz", lambda: np.array(["text"]), "not supported"),
        ("x.npz", lambda: np.ma.masked_less([1, 2], 2), "mask would be lost"),
        ("x.npy", lambda: tw.linalg.inv(tw.zeros((2, 2))), "inv"),
        ("x.npz", lambda: [tw.ones(1 << 21), tw.linalg.inv(tw.zeros((2, 2)))], "inv"),
        ("x.safetensors", lambda: [tw.ones(1 << 21), tw.linalg.inv(tw.zeros((2, 2)))], "inv"),
    ],
)
def test_a_save_that_fails_leaves_the_old_file(name, make, message, tmp_path):
    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(tw.TensorwireError, match=message):
        tw.save(tmp_path / name, make())
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(name, b"old")]


def test_a_save_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target.npy", tmp_path / "link.npy"
    target.touch(0o600)
    link.symlink_to(target)
    tw.save(link, tw.arange(3))
    assert (link.is_symlink(), target.stat().st_mode & 0o777, np.load(target).tolist()) == (True, 0o600, [0, 1, 2])


def test_missing_files_and_folders(tmp_path):
    with pytest.raises(FileNotFoundError):
        tw.load(tmp_path / "x.npy")
    with pytest.raises(FileNotFoundError, match="no folder"):
        tw.save(tmp_path / "missing" / "x.npy", tw.ones(1))


@pytest.mark.parametrize("suffix", [".npy", *ARCHIVES])
def test_a_file_cut_anywhere_is_refused(suffix, session, tmp_path):
    path = tmp_path / f"x{suffix}"
    tw.save(path, np.arange(10.0))
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(tw.InvalidArgumentError, match=f"cannot load .*x{suffix}"):
            tw.load(path)
    tw.synchronize()
    assert session.stats().tensors == 0


@pytest.mark.filterwarnings("ignore:.* was edited")
@pytest.mark.parametrize("suffix", [".npy", *ARCHIVES])
def test_a_damaged_byte_gives_no_other_kind_of_error(suffix, tmp_path):
    path = tmp_path / f"x{suffix}"
    tw.save(path, np.arange(2.0) if suffix == ".npy" else {"a": [np.arange(2.0)]})
    whole, refused = path.read_bytes(), 0
    for position in range(len(whole)):
        for flip in 1, 0x84:
            path.write_bytes(whole[:position] + bytes([whole[position] ^ flip]) + whole[position + 1 :])
            try:
                tw.load(path)
            except tw.TensorwireError as error:
                assert "cannot load" in str(error)
                refused += 1
    assert refused > len(whole) // 2


def test_a_checksum_that_fails_in_mid_upload_leaves_the_session_working(any_session, tmp_path):
    path, kept = tmp_path / "x.npz", tw.arange(3)
    np.savez(path, x=np.zeros(1 << 20))
    with open(path, "r+b") as file:
        file.seek(1 << 22)
        file.write(b"damage")
    with pytest.raises(tw.InvalidArgumentError, match="CRC"):
        tw.load(path)
    assert (kept + 1).tolist() == [1, 2, 3]


@pytest.mark.parametrize("array", [np.array([{}]), np.array(["text"]), np.zeros(2, "i4,f4")], ids=str)
def test_objects_strings_and_records_are_refused(array, tmp_path):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(TypeError, match="not supported"):
        tw.load(tmp_path / "x.npy")


def test_a_refusal_names_the_member_at_fault(tmp_path):
    np.savez(tmp_path / "x.npz", x=np.ones(2), labels=np.array(["cat", "dog"]))
    with pytest.raises(TypeError, match=r"labels\.npy.*not supported"):
        tw.load(tmp_path / "x.npz")
    with zipfile.ZipFile(tmp_path / "x.zip", "w") as archive:
        archive.writestr("notes.txt", "anything")
    with pytest.raises(ValueError, match=r"notes\.txt.*not a \.npy file"):
        tw.load(tmp_path / "x.zip")


def test_an_open_file_is_refused():
    with pytest.raises(TypeError, match="needs a file's name"):
        tw.save(io.BytesIO(), tw.ones(1))


def test_a_newer_format_says_so(tmp_path):
    safetensors.numpy.save_file({}, tmp_path / "x.safetensors", metadata={"tensorwire": json.dumps({"version": 2})})
    with pytest.raises(tw.InvalidArgumentError, match="needs a newer Tensorwire"):
        tw.load(tmp_path / "x.safetensors")
