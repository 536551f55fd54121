"""Creation, elementwise ops, indexing, manipulation, reductions and sorting."""

import numpy as np
from scipy import special

from ops import plain_nn
from ops.cases.table import among, axes, axis, case, flag, floating, inexact, one
from sample_arrays import NUMPY_DTYPES
from tensorwire_shared.attributes import ELLIPSIS, OPERAND
from tensorwire_shared.ops.elementwise import SPECIAL_FUNCTIONS, UFUNCS

# Creation. With no input, `dtype` is set to each in turn.
case("zeros ones", lambda d: ([], {"shape": d.shape()}))
case("full", lambda d: ([], {"shape": d.shape(), "fill_value": d.pick(0, 1, True)}))
case("eye", lambda d: ([], {"n_rows": d.size(), "n_cols": d.size(), "k": d.integer(-5, 5)}),
     lambda n_rows, n_cols, k, dtype: np.eye(n_rows, n_cols, k, dtype))  # fmt: skip
case("arange", lambda d: ([], {"start": d.integer(0, 9), "stop": d.integer(0, 20), "step": d.pick(1, 3, -2)}),
     lambda start, stop, step, dtype: np.arange(start, stop, step).astype(dtype), kinds="iufc")  # fmt: skip
case("linspace", lambda d: ([], {"start": d.integer(0, 9), "stop": 4.5, "num": d.size(), "endpoint": d.flag()}))


# Elementwise
def operands(d, special=True):
    x = d.array(special=special)
    y = d.pick(d.array(d.broadcastable(x.shape), mixed=True, special=special), d.array(x.shape), d.pick(2, 1.5, True))
    return d.pick([x, y], [y, x]), {}


def clip_call(d):
    x = d.array(special=True)
    return [x, d.array(d.broadcastable(x.shape)), d.pick(d.array(x.shape), d.array(()))], {}


def where_call(d):
    shape = d.shape()
    return [d.rng.random(d.broadcastable(shape)) < np.array(0.5), d.array(shape), d.array((), mixed=True)], {}


def floor_divide(x1, x2):
    """With an infinite operand the standard asks for the plain quotient, where NumPy gives NaN or -1."""
    out = np.floor_divide(x1, x2)
    return out if out.dtype.kind in "iu" else np.where(np.isinf(x1) | np.isinf(x2), np.divide(x1, x2), out)


for name, ufunc in UFUNCS.items():
    case(name, one() if ufunc.nin == 1 else operands, ufunc)
case("floor_divide", operands, floor_divide)
case("round", one(), lambda x: x if x.dtype.kind in "biu" else np.round(x))
case("real imag", one())
case("erf", one(), floating(special.erf), kinds="biuf")
case("sigmoid", one(), floating(special.expit), kinds="biuf")
case("silu", one(), floating(lambda x: x * special.expit(x)), kinds="biuf")
case("gelu", one(approximate=flag), floating(plain_nn.gelu), kinds="biuf")
case("relu", one(), lambda x: np.maximum(x, np.zeros_like(x)), kinds="biuf")
case("where", where_call)
case("clip", clip_call, kinds="biuf")
case("astype", lambda d: ([d.array(prepare=abs)], {"dtype": d.pick(*NUMPY_DTYPES)}), lambda x, dtype: x.astype(dtype))
case("increment", one(value=among(1, 7)), lambda x, value: x + value, kinds="iufc")


# Indexing
def index_call(d, with_value=False):
    x, index, keys, picked = d.array(), [], [], d.shape(0, 2)
    for size in x.shape[: d.integer(0, len(x.shape))]:
        index += [None] * d.pick(0, 0, 1)
        if size and d.flag():
            index.append(OPERAND)
            keys.append(d.pick(d.integer(-size, size - 1), d.positions(size, d.broadcastable(picked))))
        else:
            index.append((d.pick(None, d.integer(-5, 5)), d.pick(None, d.integer(-5, 5)), d.pick(None, 2, -1)))
    index = (*index, *[ELLIPSIS] * d.flag())
    value = [d.array(d.broadcastable(np.empty(x.shape)[key_of(index, keys)].shape))] if with_value else []
    return [x, *value, *keys], {"index": index}


def key_of(index, keys):
    keys = iter(keys)
    return tuple(next(keys) if e == OPERAND else ... if e == ELLIPSIS else e and slice(*e) for e in index)


def setitem(x, value, *keys, index):
    x = x.copy()
    x[key_of(index, keys)] = value
    return x


def scatter_add(x, value, *keys, index):
    out, targets = x.flatten(), np.arange(x.size).reshape(x.shape)[key_of(index, keys)]
    np.add.at(out, targets.reshape(-1), np.broadcast_to(value, targets.shape).reshape(-1))
    return out.reshape(x.shape)


def take_call(d, along=False):
    x = d.array(d.shape(1))
    n = d.axis(len(x.shape))
    lanes = [d.pick(size, 1) for size in x.shape]
    lanes[n] = d.size()
    return [x, d.positions(x.shape[n], tuple(lanes) if along else None)], {"axis": n}


case("getitem", index_call, lambda x, *keys, index: x[key_of(index, keys)])
case("setitem", lambda d: index_call(d, True), setitem)
case("scatter_add", lambda d: index_call(d, True), scatter_add)
case("take", take_call)
case("take_along_axis", lambda d: take_call(d, True))


# Manipulation
def join_call(d, least):
    x = d.array(d.shape(least))
    return [x, d.array(x.shape, mixed=True), x], {"axis": d.axis(len(x.shape) + 1 - least)}


def like_call(relate, flipped=False):
    def draw(d):
        shape = d.shape()
        return [d.array(shape), d.array(relate(d, shape))][:: -1 if flipped else 1], {}

    return draw


def roll_call(d):
    x = d.array()
    over = d.axes(len(x.shape)) or None
    return [x], {"shift": d.integers(len(over or [0]), -5, 5), "axis": over}


def sum_like(x, like):
    out = x.sum(tuple(range(x.ndim - like.ndim)), dtype=x.dtype)
    return out.sum(tuple(n for n, size in enumerate(like.shape) if size == 1), dtype=x.dtype, keepdims=True)


def widths(d, shape):
    return tuple(d.integer(0, 5) for _ in shape)


def pad(x, before, after, mode):
    return np.pad(x, list(zip(before, after)), mode) if x.ndim else x


def counts_call(d):
    counts = d.rng.integers(0, 3, d.size()).astype(d.pick("uint8", "int64"))
    return [counts], {"total": int(counts.sum())}


case("assign", one(), np.copy)
case("copy_to", one(place=among("cpu", "cpu:1")), lambda x, place: x)
case("set_layout", one(layout=among("NCHW", "NHWC")), lambda x, layout: x)
case("reshape", one(shape=lambda d, shape: d.pick((-1,), shape[::-1], (1, *shape[1:], -1))))
case("reshape_like", like_call(lambda d, shape: shape[::-1]), lambda x, like: x.reshape(like.shape))
case("permute_dims", one(axes=lambda d, shape: d.axes(len(shape), len(shape))))
case("broadcast_to", one(shape=lambda d, shape: (d.size(), *(d.size() if n == 1 else n for n in shape))))
case("broadcast_like", like_call(lambda d, s: d.broadcastable(s), True), lambda x, y: np.broadcast_to(x, y.shape))
case("sum_like", like_call(lambda d, shape: d.broadcastable(shape)), sum_like)
case("concat", lambda d: join_call(d, 1), lambda *xs, axis: np.concat(xs, axis))
case("stack", lambda d: join_call(d, 0), lambda *xs, axis: np.stack(xs, axis))
case("roll", roll_call)
case("tile", one(repetitions=lambda d, shape: d.shape()), lambda x, repetitions: np.tile(x, repetitions))
case("repeat", one(1, repeats=among(0, 1, 3), axis=axis))
case("repeat_positions", counts_call, lambda counts, total: np.repeat(np.arange(counts.size), counts))
case("pad", one(before=widths, after=widths, mode=among("constant", "edge", "reflect", "symmetric", "wrap")), pad)
case("tril triu", one(2, k=among(-9, -1, 0, 1, 9)))
case("diagonal", one(2, offset=among(-9, -1, 0, 1, 9)), module=np.linalg)


# Reductions, sorting and sets
def argsort(x, axis, descending):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    return np.argsort(-ranks if descending else ranks, axis, stable=True)


def top_k(x, k, axis, largest):
    order = np.take(argsort(x, axis, largest), np.arange(k), axis)
    return np.take_along_axis(x, order, axis), order


def top_k_call(d):
    x = d.array(d.shape(1), special=True)
    n = d.axis(len(x.shape))
    return [x], {"k": d.integer(0, x.shape[n]), "axis": n, "largest": d.flag()}


def searchsorted_call(d):
    return [d.array(d.shape(1, 1), prepare=np.sort), d.array(mixed=True)], {"side": d.pick("left", "right")}


def vector_norm(x, axis, keepdims, ord):
    if ord == -np.inf:
        return np.min(abs(inexact(x)), axis, keepdims=keepdims, initial=np.inf)
    return np.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


_dtype = among(None, None, np.dtype("complex128"))
case("sum prod", one(axis=axes, keepdims=flag, dtype=_dtype, special=False))
case("max min mean all any count_nonzero", one(axis=axes, keepdims=flag))
case("var std", one(axis=axes, keepdims=flag, correction=among(0.0, 1.0, 0.5)))
case("vector_norm", one(axis=axes, keepdims=flag, ord=among(0.0, 1.0, 2.0, 3.0, -1.0, np.inf, -np.inf)), vector_norm)
case("argmax argmin", one(axis=lambda d, shape: d.pick(None, axis(d, shape)) if shape else None, keepdims=flag))
case("cumulative_sum cumulative_prod", one(1, axis=axis, dtype=_dtype, special=False))
case("argsort", one(1, axis=axis, descending=flag), argsort)
case("sort", one(1, axis=axis, descending=flag), lambda x, **by: np.take_along_axis(x, argsort(x, **by), by["axis"]))
case("top_k", top_k_call, top_k, kinds="biuf")
case("searchsorted", searchsorted_call)
case("isin", lambda d: ([d.array(special=True), d.array(mixed=True)], {"invert": d.flag()}))
case("nonzero", one(1))
case("unique_values", one(), lambda x: np.unique(x, equal_nan=False))
case("unique_all", one())


def special_call(d):
    function = d.pick(*SPECIAL_FUNCTIONS)
    x = d.array()
    return [x, d.array(d.broadcastable(x.shape))][: SPECIAL_FUNCTIONS[function]], {"function": function}


def bitcast(x, dtype):
    data = x.copy().view("uint8")
    return data != 0 if dtype == "bool" else data.view(dtype)


case("special", special_call, lambda *xs, function: getattr(special, function)(*xs), kinds="f")
case("bitcast", lambda d: ([d.array((d.size(),))], {"dtype": d.pick("bool", "uint8", "int32", "int64")}), bitcast)


def ranks_call(d):
    x = d.array(d.shape(1), special=True)
    n = d.axis(len(x.shape))
    return [x], {"ranks": d.integers(d.size(), 0, x.shape[n] - 1) if x.shape[n] else (), "axis": n}


def counted_call(d, edges=False):
    x = d.array(d.shape(1, 1), special=edges, prepare=abs)
    weights = [d.rng.random(x.shape)] * d.flag()
    return (
        ([x, np.sort(d.rng.integers(0, 8, d.integer(1, 4))), *weights], {}) if edges else ([x, *weights], {"length": 9})
    )


def bincount(x, weights=None, *, length):
    return np.bincount(x.astype(int), weights, length).astype(int if weights is None else float)


def histogram(x, edges, weights=None):
    inside = (x[:, None] >= edges[:-1]) & (x[:, None] < edges[1:])
    inside[:, -1:] |= x[:, None] == edges[-1]
    return inside.sum(0) if weights is None else weights @ inside


def refuse_if(x, wrong, message):
    if wrong.any():
        raise ValueError(message)
    return x


case("select_ranks", ranks_call, lambda x, ranks, axis: np.take(np.sort(x, axis), np.array(ranks, int), axis))
case("bincount", counted_call, bincount, kinds="iu")
case("histogram", lambda d: counted_call(d, True), histogram, kinds="biuf")
case("refuse_if", lambda d: ([d.array(), d.rng.random(d.shape(1)) < d.pick(0, 0, 0.5)], {"message": "no"}), refuse_if)
