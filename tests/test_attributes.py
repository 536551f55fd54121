"""Typed attributes and Scalars, by themselves and as ops and programs use them."""

import httpx
import msgpack
import numpy as np
import pytest

import tensorwire as tw
from tensorwire import Attribute, AttrKind, Scalar
from tensorwire_shared.attributes import Var

EXTREMES = {
    "bool": True,
    **{f"int{bits}": -(2 ** (bits - 1)) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": 2**bits - 1 for bits in (8, 16, 32, 64)},
    "float16": 65504.0,
    "bfloat16": 1.0078125 * 2.0**100,
    "float32": 2.0**-149,
    "float64": 0.1,
    "complex64": 1.5 - 2.0**100 * 1j,
    "complex128": 0.1 + 1e300j,
}
PLAIN = {"INT32": 100, "INT64": 2**62 + 1, "FLOAT32": 3.25, "FLOAT64": 42.1, "BOOL": True, "STRING": "tést"}


def round_trip(attribute):
    return Attribute.from_bytes(attribute.to_bytes())


@pytest.mark.parametrize("dtype", EXTREMES)
def test_scalar_keeps_its_dtype_and_value_on_the_wire(any_session, dtype):
    for value in 42, EXTREMES[dtype]:
        scalar = Scalar(value, dtype)
        attribute = round_trip(Attribute(scalar))
        assert (attribute.kind, attribute.value) == (AttrKind.SCALAR, scalar)
        filled = tw.full((2,), scalar)
        assert filled.dtype == scalar.dtype == getattr(tw, dtype)
        assert filled.numpy().tobytes() == np.full(2, value, scalar.dtype).tobytes()
    assert scalar.item() == EXTREMES[dtype]


def test_scalars_survive_a_saved_program(session, tmp_path):
    with tw.static.program_guard(tw.static.Program()) as program:
        for dtype, value in EXTREMES.items():
            program.output(dtype, tw.full((), Scalar(value, dtype)))
    program.save(tmp_path / "p.twp")
    results = tw.static.Executor().run(tw.static.Program.load(tmp_path / "p.twp"), fetch_list=list(EXTREMES))
    assert list(map(Scalar, results)) == [Scalar(value, dtype) for dtype, value in EXTREMES.items()]


def test_equal_numbers_of_different_kinds_stay_apart(session):
    values = [1, 1.0, True, 0.0, -0.0, float("nan"), 2**63 + 1]
    assert len(set(map(Scalar, values))) == len(set(map(Attribute, values[:-1]))) + 1 == len(values)
    assert [repr(tw.full((), value).item()) for value in values] == list(map(repr, values))
    assert tw.increment(tw.zeros((), dtype="uint64"), 2**63 + 1).item() == 2**63 + 1


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (256, "uint8"),
        (-1, "uint64"),
        (2**64, None),
        (np.nan, "int32"),
        (np.int64(300), "int8"),
        (1j, "float64"),
        ("1", None),
    ],
)
def test_a_scalar_refuses_what_does_not_fit(value, dtype):
    with pytest.raises(tw.TensorwireError):
        Scalar(value, dtype)


def test_all_18_kinds_make_the_round_trip():
    with tw.static.program_guard(tw.static.Program()) as program:
        tw.static.while_loop(lambda i: i < 3, lambda i: i + 1, [0])
    values = {**PLAIN, "SCALAR": Scalar(1j), "VAR": Var(2), "BLOCK": program.ops[-1].attrs["body"].value}
    tags = set()
    for name, one in values.items():
        for kind, value in (AttrKind[name], one), (AttrKind[name + "S"], [one] * 2), (AttrKind[name + "S"], []):
            attribute = round_trip(Attribute(value, kind))
            assert (attribute.kind, attribute.value) == (kind, value)
            assert attribute == Attribute(value, kind)
            tags.add(msgpack.unpackb(attribute.to_bytes())[0])
    assert tags == set(range(18))
    assert {kind.name for kind in AttrKind if kind not in tags} == {"DTYPE", "PLACE", "INDEX"}


@pytest.mark.parametrize(
    ("value", "kind"),
    [(tw.bfloat16, "DTYPE"), (tw.Place("gpu:1"), "PLACE"), ((1, None, (0, None, -1), "..."), "INDEX")],
)
def test_the_further_kinds(value, kind):
    assert round_trip(Attribute(value, AttrKind[kind])).value == value


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (2**31, "INT32"),
        (1.0, "INT64"),
        (True, "INT64"),
        (1, "BOOL"),
        ("ab", "STRINGS"),
        ([1], "INT32"),
        (1j, "FLOAT64"),
    ],
)
def test_a_value_must_be_of_its_kind(value, kind):
    with pytest.raises(tw.TensorwireError):
        Attribute(value, AttrKind[kind])


@pytest.mark.parametrize("pair", [[99, 1], [0], "text", [0, "1"], [16, ["int32", b"\0"]], [17, 5], [8, [[], []]]])
def test_malformed_bytes(pair):
    with pytest.raises(tw.TensorwireError):
        Attribute.from_bytes(msgpack.packb(pair))


def test_attributes_become_scalars_of_their_own_width():
    assert Attribute(42, AttrKind.INT32).to_scalar() == Scalar(42, "int32") != Scalar(42, "int64")
    assert Attribute([42.1] * 4, AttrKind.FLOAT32S).to_scalars() == [Scalar(42.1, "float32")] * 4
    for wrong in Attribute("text").to_scalar, Attribute([1]).to_scalar, Attribute(1).to_scalars:
        with pytest.raises(TypeError):
            wrong()


def test_an_attribute_can_be_a_variable(any_session):
    with tw.static.program_guard(tw.static.Program()) as program:
        y = tw.increment(tw.ones((1,)), tw.static.data("step", (), "float64"))
    assert program.ops[-1].attrs["value"].kind == AttrKind.VAR
    assert tw.static.Executor("cpu").run(program, feed={"step": 2.5}, fetch_list=[y])[0].tolist() == [3.5]


def test_programs_use_the_kinds_that_the_server_lists(server):
    schemas = {op["name"]: op["attrs"] for op in httpx.get(f"{server.url}/v1/ops").json()["ops"]}
    assert {attr["kind"] for attrs in schemas.values() for attr in attrs.values()} <= set(AttrKind.__members__)
    with tw.static.program_guard(tw.static.Program()) as program:
        x = tw.sum(tw.nn.layer_norm(tw.full((2, 2), 3).astype("float32"))[0], axis=0, keepdims=True)
        tw.static.cond(x > 0, lambda: x, lambda: -x)
    used = [(attr.kind.name, schemas[op.name][key]["kind"]) for op in program.ops for key, attr in op.attrs.items()]
    assert all(kind == listed for kind, listed in used)
    assert {kind for kind, _ in used} >= {"SCALAR", "DTYPE", "INDEX", "FLOAT64", "BOOL", "BLOCKS", "VARS"}
