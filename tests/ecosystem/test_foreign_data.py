"""Data from pandas, PyTorch and ml_dtypes becomes the tensor that its own library says it is."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import tensorwire as tw
from sample_arrays import DTYPES, assert_same, sample
from tensorwire.static import Executor, Program, program_guard
from tensorwire.tensor.conversion import host_array

pytestmark = pytest.mark.usefixtures("session")
COLUMNS = ["float64", "float32", "int64", "uint8", "bool", "Int64", "UInt8", "Float32", "boolean", "category", "object"]
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]


class Exporter:
    """Another library's array, which speaks only DLPack."""

    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


class OldExporter(Exporter):
    """One from before DLPack had versions."""

    def __init__(self, source):
        super().__init__(source)
        self.__dlpack__ = lambda stream=None: source.__dlpack__()


def test_the_import_loads_neither_library():
    code = "import sys, tensorwire; assert not {'torch', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("seed", range(20))
def test_a_frame_is_its_columns_side_by_side(seed):
    rng = np.random.default_rng(seed)
    kinds = rng.choice(COLUMNS, rng.integers(1, 5))
    numbers = rng.integers(0, 2, (6, len(kinds)))
    frame = pd.DataFrame({n: pd.Series(numbers[:, n]).astype(kind) for n, kind in enumerate(kinds)})
    plain = [{"boolean": "bool", "category": "int64", "object": "int64"}.get(kind, kind.lower()) for kind in kinds]
    assert_same(tw.asarray(frame), numbers.astype(np.result_type(*plain)))
    assert_same(tw.asarray(frame, "float32"), numbers.astype("float32"))
    for column in frame[0], frame[0].array, pd.Index(frame[0]):
        assert_same(tw.asarray(column), numbers[:, 0].astype(plain[0]))


def test_each_column_is_cast_on_its_own():
    frame = pd.DataFrame({"id": [2**62 + 1], "size": [2.0]})
    assert tw.asarray(frame, "int64").tolist() == [[2**62 + 1, 2]]


def test_nan_is_a_number():
    assert_same(tw.asarray(pd.DataFrame({"a": [np.nan], "b": [True]})), [[np.nan, 1]])


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.Series(["a", "b"]), "string"),
        (pd.Series(["1", "2"], dtype=object), "string"),
        (pd.Series(["a", "b"], dtype="category"), "string"),
        (pd.Series(pd.to_datetime(["2020", "2021"])), "datetime"),
        (pd.Series([1, None], dtype="Int64"), "NA"),
        (pd.Series([1.5, None], dtype="Float64"), "NA"),
        (pd.Series([True, None], dtype="boolean"), "NA"),
        (pd.Series([1, pd.NA], dtype=object), "NA"),
    ],
)
def test_a_column_that_is_not_numbers_is_named(column, message):
    frame = pd.DataFrame({"size": [1.5, 2.5], "city": column})
    for data in frame, frame["city"]:
        with pytest.raises(tw.TensorwireError, match=f"'city'.*{message}"):
            tw.asarray(data, "float32")


def test_host_data_is_not_copied_on_its_way():
    array = np.ones((3, 2))
    sources = [array, array.T, torch.from_numpy(array), torch.from_numpy(array).requires_grad_()]
    sources += [pd.DataFrame(array, copy=False), pd.Series(array[0], copy=False), array.view(bool)]
    sources += [torch.from_numpy(array).view(torch.bfloat16)]
    assert all(np.shares_memory(host_array(source), array) for source in sources)


@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4)], ids=str)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pytorch_both_ways(dtype, shape):
    array = sample(shape, dtype)
    theirs = torch.tensor(array.tolist(), dtype=getattr(torch, dtype.name)).reshape(shape)
    sources = [theirs, Exporter(theirs), OldExporter(theirs)]
    if dtype.kind not in "biu":
        sources += [torch.nn.Parameter(theirs), 1 * torch.nn.Parameter(theirs)]
    for source in sources:
        for upload in tw.asarray, tw.from_dlpack:
            assert_same(upload(source), array)
            assert upload(source).stop_gradient
    assert_same(tw.from_dlpack(Exporter(theirs.t())), array.T)
    assert_same(tw.asarray(theirs.t()), array.T)
    for exported in tw.asarray(array), tw.asarray(array).__dlpack__():
        back = torch.from_dlpack(exported)
        assert (back.dtype, back.shape, back.tolist()) == (theirs.dtype, theirs.shape, theirs.tolist())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_list_of_parameters(dtype):
    weight = torch.nn.Parameter(torch.tensor([1.5, -2], dtype=getattr(torch, dtype)))
    assert_same(tw.asarray([[weight], [-weight]]), np.array([[[1.5, -2]], [[-1.5, 2]]], getattr(tw, dtype)))


@pytest.mark.parametrize("make", [lambda: torch.eye(2).to_sparse(), lambda: torch.ones(2, device="meta")])
def test_a_pytorch_tensor_without_plain_elements_is_refused(make, tmp_path):
    for use in tw.asarray, lambda x: tw.save(tmp_path / "x.npz", [x]):
        with pytest.raises(tw.InvalidTypeError, match="PyTorch"):
            use(make())


def test_a_training_checkpoint_of_pytorchs(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).bfloat16()
    optimiser = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 2).bfloat16()).square().sum().backward()
    optimiser.step()
    tw.save(tmp_path / "x.safetensors", {"model": model.state_dict(), "optimiser": optimiser.state_dict()})
    found = tw.load(tmp_path / "x.safetensors")
    torch.testing.assert_close({n: torch.from_dlpack(x) for n, x in found["model"].items()}, dict(model.state_dict()))
    assert found["optimiser"]["param_groups"] == optimiser.state_dict()["param_groups"]
    assert found["optimiser"]["state"][0]["exp_avg"].tolist() == optimiser.state_dict()["state"][0]["exp_avg"].tolist()


@pytest.mark.parametrize("size", [256, 3 << 19])
@pytest.mark.parametrize("name", FLOAT8)
def test_every_8_bit_float_is_widened_exactly(name, size, tmp_path):
    bits = np.arange(size).astype("uint8")
    theirs = torch.from_numpy(bits).view(getattr(torch, name))
    safetensors.torch.save_file({"w": theirs}, tmp_path / "theirs.safetensors")
    tw.save(tmp_path / "ours.safetensors", {"w": theirs})
    found = [tw.load(tmp_path / file)["w"] for file in ("theirs.safetensors", "ours.safetensors")]
    found += [tw.asarray(theirs), tw.from_dlpack(Exporter(theirs)), tw.asarray(bits.view(getattr(ml_dtypes, name)))]
    for x in found:
        assert x.dtype == tw.bfloat16
        np.testing.assert_array_equal(x.numpy().astype("float32"), theirs.float().numpy())


@pytest.mark.filterwarnings("ignore:.* holds a copy of the array")
@pytest.mark.parametrize("size", [50, 3 << 19])
def test_any_byte_but_zero_is_true(size, tmp_path):
    raw = np.random.default_rng(size).choice(np.array([0, 1, 2, 128, 255], "uint8"), size)
    odd, truth = raw.view(bool), (raw != 0).view("uint8")
    np.save(tmp_path / "x.npy", odd)
    np.savez(tmp_path / "x.npz", x=odd)
    safetensors.numpy.save_file({"x": odd}, tmp_path / "x.safetensors")
    found = [tw.asarray(odd), tw.asarray(odd[::-1])[::-1], tw.asarray(torch.from_numpy(odd)), tw.from_dlpack(odd)]
    found += [tw.load(tmp_path / "x.npy"), tw.load(tmp_path / "x.npz")["x"], tw.load(tmp_path / "x.safetensors")["x"]]
    found += [tw.jit(lambda x: x)(odd), tw.jit(lambda: tw.asarray(odd))()]
    for x in found:
        assert np.array_equal(x.numpy().view("uint8"), truth)
        assert x.sum().item() == truth.sum()
    for dtype in tw.uint8, tw.bfloat16, tw.float32:
        assert_same(tw.asarray(odd, dtype), truth.astype(dtype))
    tw.save(tmp_path / "x.npy", odd)
    assert np.array_equal(np.load(tmp_path / "x.npy").view("uint8"), truth)
    assert raw.max() == 255


def test_odd_bools_in_a_saved_program(tmp_path):
    program, path, marks = Program(), tmp_path / "x.twp", bytes([1, 0] * 8)
    with program_guard(program):
        program.output("mask", tw.asarray(np.frombuffer(marks, bool)))
    program.save(path)
    path.write_bytes(path.read_bytes().replace(marks, bytes([7, 0] * 8)))
    assert Executor().run(Program.load(path), fetch_list="mask")[0].tobytes() == marks


def test_a_pytorch_tensor_is_compared_by_element():
    x, labels = tw.asarray([1, 2]), torch.tensor([1, 3])
    assert (x == labels).tolist() == (labels == x).tolist() == [True, False]
    assert (x != labels).tolist() == (x < labels).tolist() == [False, True]
    assert (x * labels).tolist() == [1, 6]


@pytest.mark.parametrize("make", [pd.Series, torch.tensor], ids=["pandas", "torch"])
def test_an_in_place_operator_writes_other_libraries_data(make):
    x = tw.ones(3)
    part = x[1:]
    part += make([1.0, 2.0])
    assert isinstance(part, tw.Tensor) and x.tolist() == [1, 2, 3]
