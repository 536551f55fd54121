"""Whatever a release stored opens whole. Each format's first release wrote its file in data/, so never write them."""

import importlib
import pickle
import re
from pathlib import Path

import pytest

import tensorwire as tw
from tensorwire.static import Executor, Program
from tensorwire_server import users_file

DATA = Path(__file__).parent / "data"


def assert_whole(value):
    assert list(value)[:6] == ["weight", "again", "image", "history", "rows", 7]
    for name in "weight", "again":
        assert (value[name].dtype, value[name].tolist()) == (tw.float32, [[0, 1, 2], [3, 4, 5]])
    image, history, rows = value["image"], value["history"], value["rows"]
    assert (image.dtype, image.layout, image.tolist()) == (tw.uint8, tw.Layout.NHWC, [[[[0], [1]], [[2], [3]]]])
    assert (type(history), [x.tolist() for x in history]) == (tw.TensorArray, [[0.5], [True, False]])
    assert (type(rows), rows.numpy().tolist()) == (tw.SelectedRows, [[2], [0], [0], [1], [0]])
    assert value[7] == [(12, 0.25), "größe", None]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_a_checkpoint(suffix, session):
    value = tw.load(DATA / f"checkpoint-1{suffix}")
    assert_whole(value)
    if suffix == ".safetensors":
        assert (value["half"].dtype, value["half"].tolist()) == (tw.bfloat16, [1.5, -2])


def test_pickled_tensors(session):
    value = pickle.loads((DATA / "tensors.pickle").read_bytes())
    assert_whole(value)
    assert value["weight"] is value["again"] and not value["weight"].stop_gradient
    assert (value["half"].dtype, value["half"].tolist()) == (tw.bfloat16, [1.5, -2])


@pytest.mark.parametrize(
    ("module", "name", "fn"),
    [
        ("solvers", "SlogdetResult", tw.linalg.slogdet),
        ("decompositions", "EigResult", tw.linalg.eigh),
        ("decompositions", "QRResult", tw.linalg.qr),
        ("decompositions", "SVDResult", tw.linalg.svd),
    ],
)
def test_a_pickled_result_finds_its_class(session, module, name, fn):
    assert pickle.loads(f"ctensorwire.linalg.{module}\n{name}\n.".encode()) is type(fn(tw.eye(2)))


def test_a_program(session):
    """It holds y = x @ [[1], [2]] + 0.5, negated if its sum is below zero, and a counter."""
    program = Program.load(DATA / "program-1.twp")
    for count, (x, expected) in enumerate([([[1, 1], [0, 1]], [[3.5], [2.5]]), ([[-1, -1]], [[2.5]])], 1):
        y, calls = Executor().run(program, feed={"x": x}, fetch_list=["y", "calls"])
        assert (y.tolist(), calls.item()) == (expected, count)


def test_a_program_with_named_sizes(session):
    """It holds y = x[: n // 2] + [0, 10, 20, 30][: n // 2] + n."""
    program = Program.load(DATA / "program-2.twp")
    for x, expected in ([1, 1], [3]), ([1, 2, 3, 4, 5], [6, 17]):
        assert Executor().run(program, feed={"x": x}, fetch_list=["y"])[0].tolist() == expected


def test_a_users_file():
    path = DATA / "users-1.toml"
    ops, vision = re.findall("[0-9a-f]{64}", path.read_text())
    assert users_file.read(path) == {
        "ops": users_file.Entry(ops, {}, True),
        "vision": users_file.Entry(vision, {"default": 8 << 30, "gpu:0": 1 << 30}, False),
    }


def test_sessions_can_be_imported_from_their_released_module():
    assert importlib.import_module("tensorwire.session").Session is tw.Session
