"""Axes of size 1 change no op's values, up to the most axes that a tensor may have."""

import itertools

import numpy as np
import pytest

from ops.cases import CASES
from ops.drawing import Array, Draw
from tensorwire_server.backends.cpu.backend import CpuBackend
from tensorwire_server.backends.reference.lowering import lower
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import ELLIPSIS, OPERAND
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import TensorwireError
from tensorwire_shared.places import CPU
from tensorwire_shared.specs import WEAK, spec_of

pytestmark = pytest.mark.filterwarnings("ignore")
BACKEND = CpuBackend(CPU, aten=True)
RANKS = 33, 64
ALL = (None, None, None)
# These take a fixed number of axes, so a higher rank is refused.
FIXED = {
    *("bincount", "convolve", "histogram", "lstsq"),
    *(
        "arange",
        "eye",
        "linspace",
        "repeat_positions",
        "bitcast",
        "fold",
        "unfold",
        "interpolate",
        "interpolate_backward",
    ),
    *("conv2d", "convolution", "convolution_backward"),
    *("avg_pool2d", "avg_pool2d_backward", "max_pool2d", "max_pool2d_backward"),
}
# The operands that get more axes, where that is not all of them.
LIFTED = {"searchsorted": [1], "solve": [0], "take": [0]}
LIFTED |= {name: [0] for name in ("embedding", "linear", "layer_norm", "getitem", "setitem", "scatter_add")}


class LargeDraw(Draw):
    """Large enough for the generated loops and ATen."""

    def __init__(self, seed, is_batch):
        super().__init__(seed)
        self.is_batch = is_batch

    def size(self):
        return self.integer(64, 70)

    def shape(self, least=0, most=3):
        return (2,) * most if most < 3 or self.is_batch else (130, 131)

    def broadcastable(self, shape):
        return shape


def run(name, operands, attrs, choose=CpuBackend.lower):
    specs = tuple(spec_of(x.shape, x.dtype, CPU) if hasattr(x, "shape") else WEAK[type(x)] for x in operands)
    call = Call(name, attrs).at(CPU)
    results = choose(BACKEND, call, specs, call.infer(specs)).fn(*operands)
    return results if isinstance(results, tuple) else (results,)


def lifted(name, operands, attrs, count):
    """The call with `count` more axes in front."""
    ones, attrs = (1,) * count, dict(attrs)
    chosen = LIFTED.get(name, range(len(operands)))
    operands = [x.reshape(ones + x.shape) if n in chosen and hasattr(x, "shape") else x for n, x in enumerate(operands)]
    for key in {"axis", "axes"} & attrs.keys():
        if isinstance(attrs[key], int):
            attrs[key] += count * (attrs[key] >= 0)
        elif attrs[key] is not None:
            attrs[key] = tuple(n + count * (n >= 0) for n in attrs[key])
    fronts = {"shape": ones, "repetitions": ones, "before": (0,) * count, "after": (0,) * count}
    fronts |= {"index": (ALL,) * count} | ({"axes": tuple(range(count))} if name == "permute_dims" else {})
    attrs |= {key: (*front, *attrs[key]) for key, front in fronts.items() if key in attrs}
    if name == "einsum":
        equation = attrs["equation"].replace("...", "z" * ("..." in attrs["equation"]))
        attrs["equation"] = "..." + equation.replace(",", ",...").replace("->", "->...")
    return operands, attrs


def calls(name):
    for draw, dtype in *((Draw(seed), "float32") for seed in range(6)), (Draw(6), "int16"), (Draw(7), "complex64"):
        yield CASES[name].draw(draw), dtype
    yield CASES[name].draw(Draw(8, "empty")), "float32"
    if name not in FIXED:
        yield CASES[name].draw(LargeDraw(9, name.startswith(("attention", "tile", "broadcast_to")))), "float32"


@pytest.mark.parametrize("name", sorted(CASES))
def test_more_axes_change_nothing(name):
    compared = 0
    for (inputs, attrs), dtype in calls(name):
        operands = [x.build(dtypes.as_dtype(dtype)) if isinstance(x, Array) else x for x in inputs]
        operands = [np.asarray(x) if isinstance(x, np.generic) else x for x in operands]
        attrs = attrs if inputs else {**attrs, "dtype": dtype}
        if name == "matmul" and min(x.ndim for x in operands) == 1:
            continue
        try:
            expected = run(name, operands, attrs)
        except (TensorwireError, ValueError):
            continue
        selection = run("getitem", [operands[0], *operands[2:]], attrs) if name in ("setitem", "scatter_add") else ()
        ranks = (33, 48) if name == "einsum" else RANKS  # an equation has 52 labels
        for rank, choose in itertools.product(ranks, (CpuBackend.lower, lower)):
            count = rank - max(np.ndim(x) for x in (*operands, *expected, *selection))
            if name in FIXED and operands:
                with pytest.raises(TensorwireError):
                    run(name, *lifted(name, operands, attrs, count))
            else:
                found = run(name, *lifted(name, operands, attrs, count), choose)[-len(expected) :]
                for one, other in zip(found, expected, strict=True):
                    np.testing.assert_allclose(one.reshape(-1), other.reshape(-1), rtol=1e-3, atol=1e-3)
            compared += 1
    assert compared


@pytest.mark.parametrize("rank", RANKS)
@pytest.mark.parametrize("count", [0, 3, 5000])
def test_positions_with_many_axes(rank, count):
    x, flat = np.arange(4.0), np.arange(count) % 4
    positions, index = flat.reshape((1,) * (rank - 2) + (count, 1)), {"index": (OPERAND,)}
    for found in run("getitem", [x, positions], index), run("take", [x, positions], {}):
        assert (found[0].shape, found[0].ravel().tolist()) == (positions.shape, flat.tolist())
    for value in 1.0, np.ones(positions.shape), np.ones((count, 1)):
        assert run("scatter_add", [x, value, positions], index)[0].tolist() == list(x + np.bincount(flat, minlength=4))
        assert run("setitem", [x, value, positions], index)[0].tolist() == [1 if n in flat else n for n in range(4)]


@pytest.mark.parametrize("rank", [32, 33, 63, 64])
@pytest.mark.parametrize("tail", [(), (ELLIPSIS,)])
def test_positions_for_every_axis(rank, tail):
    """As a mask of that rank gives."""
    x = np.arange(6.0).reshape(2, *(1,) * (rank - 2), 3)
    positions, index = run("nonzero", [x > 3], {}), {"index": (OPERAND,) * rank + tail}
    assert run("getitem", [x, *positions], index)[0].tolist() == [4, 5]
    assert run("setitem", [x, 9.0, *positions], index)[0].ravel().tolist() == [0, 1, 2, 3, 9, 9]
    assert run("scatter_add", [x, 9.0, *positions], index)[0].ravel().tolist() == [0, 1, 2, 3, 13, 14]


@pytest.mark.parametrize("name", ["getitem", "setitem", "scatter_add"])
def test_any_index_into_many_axes(name):
    for seed in range(200):
        inputs, attrs = CASES[name].draw(Draw(seed, "empty" if seed % 10 == 0 else None))
        operands = [x.build(dtypes.int64) if isinstance(x, Array) else x for x in inputs]
        operands = [np.asarray(x) if isinstance(x, np.generic) else x for x in operands]
        expected = CASES[name].reference(*operands, **attrs)
        more, more_attrs = lifted(name, operands, attrs, 40)
        if name != "getitem":  # the new axes may come between those of the selection
            shape = run("getitem", [operands[0], *operands[2:]], attrs)[0].shape
            more_shape = run("getitem", [more[0], *more[2:]], more_attrs)[0].shape
            more[1] = np.broadcast_to(operands[1], shape).reshape(more_shape)
        assert run(name, more, more_attrs)[0].ravel().tolist() == expected.ravel().tolist()
