"""Every op, in every dtype: the inferred spec is the result's, and both are what NumPy gives."""

import math
import os

import numpy as np
import pytest
from hypothesis import Phase, example, given, settings

import tensorwire as tw
from ops.cases import CASES
from ops.drawing import Array, Draw
from sample_arrays import DTYPES
from tensorwire.tensor.dispatch import dispatch
from tensorwire_shared import dtypes
from tensorwire_shared.ops import OPS
from tensorwire_shared.ops.elementwise import UFUNCS

EXAMPLES = int(os.environ.get("OP_EXAMPLES", "8"))  # raise it for a longer search
RUN_BLOCKS = {"cond", "while_loop", "run"}
DRAWS = {  # for each, a call and the range of its values
    "random_normal": (lambda shape, dtype: tw.random.normal(shape, 5, 0.1, dtype=dtype), "f", 4, 6),
    "random_uniform": (lambda shape, dtype: tw.random.uniform(shape, 2, 3, dtype=dtype), "f", 2, 3),
    "random_integers": (lambda shape, dtype: tw.random.integers(2, 7, shape, dtype=dtype), "iu", 2, 7),
    "random_permutation": (lambda s, dtype: tw.random.permutation(math.prod(s), dtype=dtype).reshape(s), "iu", 0, 64),
    "dropout": (lambda shape, dtype: tw.nn.dropout(tw.ones(shape, dtype=dtype), 0.75), "f", 0, 4.1),
}
pytestmark = [pytest.mark.usefixtures("connected"), pytest.mark.filterwarnings("ignore")]


def listed(results):
    return [np.asarray(x) for x in (results if isinstance(results, tuple) else [results])]


def expected_of(name, inputs, attrs, dtype):
    """NumPy's results. Where every float is a 16-bit one, that is the float32 result, rounded once.

    Transforms go through complex64, so that of `irfftn` stays float32.
    """
    reference = CASES[name].reference
    floats = {x.dtype for x in inputs if hasattr(x, "dtype") and dtypes.KIND[x.dtype] in "fc"}
    promoted = inputs[1:] if name == "where" else inputs if name in (*UFUNCS, "matmul", "concat", "stack") else []
    mixed = any(getattr(x, "dtype", dtype) != dtype for x in promoted)
    if dtype not in dtypes.HALVES or floats - {dtype} or mixed or name in ("astype", "bitcast", "nextafter"):
        if name == "nextafter" and dtype == tw.bfloat16:
            inputs = [np.asarray(x, dtype) for x in inputs]
        return listed(reference(*inputs, **attrs))
    wide = [x.astype("float32") if getattr(x, "dtype", None) == dtype else x for x in inputs]
    results = listed(reference(*wide, **(attrs if inputs else {**attrs, "dtype": "float32"})))
    if name.startswith("normalize"):  # the statistics stay float32
        return [results[0].astype(dtype), *results[1:]]
    return [x.astype(dtype) if x.dtype == "float32" and name != "irfftn" else x for x in results]


def run(name, inputs, attrs):
    tensors = [tw.asarray(x) if hasattr(x, "dtype") else x for x in inputs]
    outputs = dispatch(name, tensors, attrs if inputs else {**attrs, "place": tw.zeros(()).place})
    *results, after = tw.to_numpy([*outputs, [x for x in tensors if isinstance(x, tw.Tensor)]])
    assert [x.tobytes() for x in after] == [x.tobytes() for x in inputs if hasattr(x, "dtype")], "an input changed"
    assert [(x.shape, x.dtype) for x in outputs] == [(x.shape, x.dtype) for x in results]
    return results


def comparable(x):
    return x.astype(float) if x.dtype in dtypes.HALVES else x


def compare(name, inputs, attrs, dtype):
    case = CASES[name]
    try:
        expected = expected_of(name, inputs, attrs, dtype) if dtypes.KIND[dtype] in case.kinds else None
    except (TypeError, ValueError, IndexError):
        expected = None
    if expected is None:
        with pytest.raises(tw.TensorwireError) as refusal:
            run(name, inputs, attrs)
        assert isinstance(refusal.value, TypeError | ValueError | IndexError)
        return False
    found = run(name, inputs, attrs)
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in expected]
    eps = max((float(tw.finfo(x.dtype).eps) for x in found if dtypes.KIND[x.dtype] in "fc"), default=0)
    tolerance = max(eps, min(64 * eps, 1e-4))  # one step of a 16-bit float
    found, expected = (case.canonical(*map(comparable, side)) for side in (found, expected))
    for one, other in zip(found, expected):
        if other.dtype.kind in "biu":
            np.testing.assert_array_equal(one, other)
        else:
            np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance * case.scale)
    return True


def test_each_op_has_a_case():
    assert sorted([*CASES, *DRAWS, *RUN_BLOCKS]) == sorted(OPS)


@pytest.mark.parametrize("name", sorted(set(OPS) - set(DRAWS) - RUN_BLOCKS))
def test_op_agrees_with_numpy(name):
    compared = []

    @settings(max_examples=EXAMPLES, phases=[Phase.explicit, Phase.generate], report_multiple_bugs=False)
    @example(seed=1, edge="lowest rank")
    @example(seed=2, edge="empty")
    @given(seed=Draw.seeds, edge=Draw.edges)
    def agrees(seed, edge):
        inputs, attrs = CASES[name].draw(Draw(seed, edge))
        for dtype in DTYPES:
            arrays = [x.build(dtype) if isinstance(x, Array) else x for x in inputs]
            given_attrs = attrs if inputs else {**attrs, "dtype": dtype}
            try:
                compared.append(compare(name, arrays, given_attrs, dtype))
            except BaseException as error:
                error.add_note(f"{name} in {dtype}: {given_attrs} {arrays}")
                raise

    agrees()
    assert any(compared), "every call was refused, so no value was compared"


@pytest.mark.parametrize("name", sorted(DRAWS))
@pytest.mark.parametrize("shape", [(), (0, 2), (4, 16)])
def test_a_draw_has_its_spec_and_range(name, shape):
    draw, kinds, low, high = DRAWS[name]
    tw.random.seed(0)
    for dtype in DTYPES:
        if dtypes.KIND[dtype] not in kinds:
            with pytest.raises(TypeError):
                draw(shape, dtype)
            continue
        out = draw(shape, dtype)
        values = out.numpy()
        assert (out.shape, out.dtype) == (values.shape, values.dtype) == (shape, dtype)
        assert ((low <= values.astype(float)) & (values.astype(float) < high)).all()
