"""A tensor in several places of a container stays one tensor, as it does under Python's own deepcopy."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch

import tensorwire as tw
from tensorwire import tree
from tensorwire.static import Executor, Program, data, program_guard

pytestmark = pytest.mark.usefixtures("session")


@pytest.fixture(params=[".npz", ".safetensors", "publish", "copy_to", "to_numpy", "deepcopy", "pickle"])
def carry(request, tmp_path, other):
    def through_file(value):
        tw.save(tmp_path / f"x{request.param}", value)
        return tw.load(tmp_path / f"x{request.param}")

    def through_name(value):
        tw.publish("tied", value)
        found = tw.lookup("tied")
        tw.unpublish("tied")
        return found

    return {
        "publish": through_name,
        "copy_to": lambda value: tw.copy_to(value, other),
        "to_numpy": tw.to_numpy,
        "deepcopy": copy.deepcopy,
        "pickle": lambda value: pickle.loads(pickle.dumps(value)),
    }.get(request.param, through_file)


FROM_THE_HOST = pytest.mark.parametrize("carry", [".npz", ".safetensors", "publish", "copy_to"], indirect=True)


def drawn(rng, pool, depth=3):
    if not depth:
        return pool[rng.integers(len(pool))]
    kind = rng.choice(["dict", "list", "tuple", "array"])
    items = [drawn(rng, pool, 0 if kind == "array" else rng.integers(depth)) for _ in range(rng.integers(2, 5))]
    if kind == "dict":
        return dict(zip(["format", "a.0", "a", "tensorwire"], items))
    return {"list": list, "tuple": tuple, "array": tw.TensorArray}[kind](items)


def pattern(value):
    """For each leaf, the first position of the same object."""
    ids = [id(leaf) for leaf in tree.flatten(value)[0]]
    return [ids.index(one) for one in ids]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(8))
def test_what_was_tied_stays_tied_and_nothing_else(seed, carry):
    rng = np.random.default_rng(seed)
    first, image = tw.asarray(rng.normal(size=3)), tw.asarray(rng.normal(size=(1, 2, 2, 3)), layout="NHWC")
    value = drawn(rng, [first, first.detach(), first.copy(), first[1:], image, tw.zeros(0), tw.asarray(2)])
    found = carry(value)
    assert (pattern(found), tree.flatten(found)[1]) == (pattern(value), tree.flatten(value)[1])
    for ours, original in zip(tree.flatten(found)[0], tree.flatten(value)[0]):
        assert (ours.tolist(), getattr(ours, "layout", original.layout)) == (original.tolist(), original.layout)


def test_a_view_becomes_a_tensor_of_its_own(carry):
    w = tw.zeros((2, 3))
    whole, turned = carry([w, w.T])
    whole += 1
    assert turned.tolist() == [[0, 0]] * 3


def test_structured_values_keep_their_ties(other):
    w = tw.arange(2)
    array = tw.TensorArray([w, w.copy(), w])
    for found in tw.assign(array), tw.assign(array, tw.TensorArray()), array.copy_to(other), array.numpy():
        assert pattern(found) == [0, 1, 0] and found[0] is not w


def test_both_uses_of_a_tied_copy_reach_the_gradient(other):
    w = tw.ones(2)
    w.stop_gradient = False
    first, second = tw.copy_to([w, w], other)
    (2 * first + 3 * second).sum().backward()
    assert w.grad.tolist() == [5, 5]


def test_equal_numbers_are_not_tied(other):
    assert pattern(tw.copy_to([1, 1, np.True_, np.True_], other)) == [0, 1, 2, 3]


def tied_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.ModuleDict({"wte": torch.nn.Embedding(5, 3), "head": torch.nn.Linear(3, 5)})
    model["head"].weight = model["wte"].weight
    return model


@FROM_THE_HOST
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("form", ["state_dict", "parameters", "arrays"])
def test_a_pytorch_model_keeps_its_ties(form, dtype, carry):
    state = tied_model(0).to(dtype).state_dict(keep_vars=form == "parameters")
    if form == "arrays":
        state = {name: x.numpy() for name, x in state.items()}
    found = carry(state)
    assert pattern(found) == [0, 0, 2]
    assert {name: x.tolist() for name, x in found.items()} == {name: x.tolist() for name, x in state.items()}


@FROM_THE_HOST
def test_other_readings_of_the_same_memory_are_not_tied(carry):
    square, z = torch.arange(4.0).reshape(2, 2), torch.tensor([1 + 2j])
    value = [square, square.T, square[0], square[:, 0], square.view(torch.int32), z, z.conj(), z.imag, z.conj().imag]
    value += [torch.zeros(0), torch.zeros(0), square.numpy().T, square.numpy()[:1]]
    found = carry(value)
    assert pattern(found) == list(range(len(value)))
    assert [x.tolist() for x in found] == [x.tolist() for x in value]


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_a_tied_tensor_is_uploaded_once(suffix, session, tmp_path):
    w = np.ones(1000)
    tw.save(tmp_path / f"x{suffix}", {"a": w, "b": w})
    kept = tw.load(tmp_path / f"x{suffix}")
    tw.synchronize()
    assert (session.stats().tensors, list(kept)) == (1, ["a", "b"])


def test_numpy_finds_every_name(tmp_path):
    w = tw.arange(3)
    tw.save(tmp_path / "x.npz", {"a": w, "b": w})
    with np.load(tmp_path / "x.npz") as archive:
        assert archive["a"].tolist() == archive["b"].tolist() == [0, 1, 2]


def test_hugging_faces_loaders_fill_a_tied_model(tmp_path):
    hub = pytest.importorskip("huggingface_hub")
    source, path = tied_model(0), tmp_path / "model.safetensors"
    tw.save(path, tw.copy_to(source.state_dict(), "cpu"))
    with safetensors.safe_open(path, "pt") as file:
        assert set(file.keys()) == {"wte.weight", "head.bias"}
        assert (file.metadata()["format"], file.metadata()["head.weight"]) == ("pt", "wte.weight")
    for load in safetensors.torch.load_model, lambda model, path: hub.load_torch_model(model, path, strict=False):
        load(model := tied_model(1), path)
        torch.testing.assert_close(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("writer", ["safetensors", "hub", "hub in shards"])
def test_hugging_faces_writers_keep_their_ties(writer, tmp_path):
    hub, model = pytest.importorskip("huggingface_hub"), tied_model(0)
    if writer == "safetensors":
        safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    else:
        hub.save_torch_model(model, tmp_path, max_shard_size=30 if "shards" in writer else 1000)
    found = tw.load(tmp_path)
    assert found["head.weight"] is found["wte.weight"]
    assert {name: x.tolist() for name, x in found.items()} == {n: x.tolist() for n, x in model.state_dict().items()}


def test_a_saved_program_holds_a_tied_weight_once(tmp_path):
    w, program = tw.ones(1000), Program()
    model = {"in": w, "out": w}
    with program_guard(program):
        model["in"] += data("step", [])
        program.output("total", model["out"].sum() + model["out"][:10].sum())
    program.save(tmp_path / "x.twp")
    assert (tmp_path / "x.twp").stat().st_size < 1.5 * w.nbytes
    loaded = Program.load(tmp_path / "x.twp")
    assert [Executor().run(loaded, {"step": 1.0}, "total")[0].item() for _ in range(2)] == [2020, 3030]
