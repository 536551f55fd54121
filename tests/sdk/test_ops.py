"""Functions and operators give NumPy's values, shapes and dtypes."""

import itertools
import operator

import numpy as np
import pytest

import tensorwire as tw
from sample_arrays import DTYPES, NUMPY_DTYPES, assert_same, sample

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::numpy.exceptions.ComplexWarning")
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and_", "or_", "xor", "lshift", "rshift"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


def agree(function, *operands):
    """`function(namespace, *operands)` gives the same in both libraries, or raises the same built-in error."""
    tensors = [tw.asarray(x) if isinstance(x, np.ndarray) else x for x in operands]
    try:
        expected = function(np, *operands)
    except (TypeError, ValueError, IndexError, OverflowError) as error:
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        with pytest.raises(kind):
            function(tw, *tensors).numpy()
    else:
        assert_same(function(tw, *tensors), expected, exact=False)


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_operators_on_every_pair_of_dtypes(session, name):
    def function(xp, a, b):
        return getattr(operator, name)(a, b)

    for first, second in itertools.product(NUMPY_DTYPES, repeat=2):
        agree(function, sample((2, 1), first), sample((3,), second, 1))
    for dtype, number in itertools.product(NUMPY_DTYPES[1:], (True, 3, -2, 300, 1.5, 2j)):
        agree(function, sample((3,), dtype), number)
        agree(function, number, sample((), dtype))


@pytest.mark.parametrize("name", ARITHMETIC)
def test_in_place_operators(session, name):
    for first, second in itertools.product(["bool", "uint8", "int32", "int64", "float32", "float64"], repeat=2):
        function = getattr(operator, "i" + name.rstrip("_"))
        agree(lambda xp, a, b, f=function: f(a, b), sample((2, 3), first), sample((3,), second, 1))


def test_host_data_on_either_side_of_an_operator(session):
    array = sample((2, 2))
    x = tw.asarray(array)
    for host in array.T, array.tolist():
        assert_same(host - x, host - array)
        assert_same(x @ host, array @ host)
        assert_same(host @ x, host @ array)
    for found, expected in zip((*divmod(x, 2), *divmod(7, x)), (*divmod(array, 2), *divmod(7, array))):
        assert_same(found, expected)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "tanh", "negative", "positive", "abs", "bitwise_invert"])
def test_unary_functions(session, name):
    for dtype, shape in itertools.product(NUMPY_DTYPES, [(), (0, 2), (2, 3)]):
        agree(lambda xp, a: getattr(xp, name)(a), sample(shape, dtype))
    agree(lambda xp, a: getattr(xp, name)(a), np.array([np.nan, np.inf, -np.inf, -1, 0]))


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "min", "max", "all", "any", "argmin", "argmax"])
def test_reductions(session, name):
    arrays = [sample((2, 3), dtype) for dtype in NUMPY_DTYPES if dtype.kind != "c"]
    arrays += [sample((0, 3)), np.array([[1, np.nan, 0], [2, 2, np.inf]])]
    for array, axis, keepdims in itertools.product(arrays, [None, 0, -1, (1, 0), 2], [False, True]):
        agree(lambda xp, a, n=axis, keep=keepdims: getattr(xp, name)(a, axis=n, keepdims=keep), array)
    agree(lambda xp, a: getattr(xp, name)(a), sample(()))


def test_astype_and_where_between_all_dtypes(session):
    for first, second in itertools.product(DTYPES, repeat=2):
        array = sample((4,), first)
        assert_same(tw.asarray(array).astype(second), array.astype("complex128").astype(second))
    for first, second in itertools.product(NUMPY_DTYPES, repeat=2):
        agree(lambda xp, *parts: xp.where(*parts), sample((4,), bool), sample((2, 1), first), sample((), second))
        agree(lambda xp, a, b: xp.concat([a, b], axis=-1), sample((2, 0), first), sample((2, 3), second))


def test_bfloat16_is_computed_in_float32(session):
    array = sample((40, 40), tw.bfloat16)
    x, wide = tw.asarray(array), array.astype("float32")
    for function in (lambda xp, a: xp.sum(a)), (lambda xp, a: a @ a), (lambda xp, a: xp.exp(a)), (lambda xp, a: a / 3):
        assert_same(function(tw, x), function(np, wide).astype(tw.bfloat16), exact=False)


def test_matmul(session):
    shapes = [(), (3,), (2, 3), (3, 3), (3, 0), (0, 3), (4, 1, 2, 3), (5, 3, 2)]
    for first, second in itertools.product(shapes, repeat=2):
        agree(lambda xp, a, b: a @ b, sample(first), sample(second, seed=1))
    for dtype in NUMPY_DTYPES:
        agree(lambda xp, a: xp.matmul(a, a.T), sample((2, 3), dtype))


FUNCTIONS = [
    lambda xp, a: xp.arange(2, 20, 3),
    lambda xp, a: xp.arange(1, 0, -0.1),
    lambda xp, a: xp.arange(5, 0),
    lambda xp, a: xp.linspace(0, 1, 7, endpoint=False, dtype="float32"),
    lambda xp, a: xp.eye(2, 4, k=1, dtype="int8"),
    lambda xp, a: xp.full((2, 0), True),
    lambda xp, a: xp.full_like(a, 7),
    lambda xp, a: xp.full((2, 3), [1, 2, 3]),
    lambda xp, a: xp.full((2, 3), np.array([[1.5], [2.5]]), dtype="int8"),
    lambda xp, a: xp.full((2, 3), [1, 2]),
    lambda xp, a: xp.full((5, 4), a[0, 1], dtype="float32"),
    lambda xp, a: xp.full_like(a, [1.5, 2, 3, 4]),
    lambda xp, a: xp.asarray([a[0, 0, 1] / 1, 2**62 + 1], dtype="int64"),
    lambda xp, a: xp.eye(2, k=2**63),
    lambda xp, a: xp.sort(-a, axis=None),
    lambda xp, a: xp.argsort(-a, axis=None),
    lambda xp, a: xp.take_along_axis(a, xp.asarray([7, 1]), axis=None),
    lambda xp, a: xp.pad(a, (1, 2), constant_values=(7, 8)),
    lambda xp, a: xp.pad(a[0], 1, constant_values=((1, 2), (3, 4))),
    lambda xp, a: xp.ones_like(a, dtype="uint8"),
    lambda xp, a: xp.reshape(a, (4, -1)),
    lambda xp, a: xp.reshape(xp.permute_dims(a, (2, 0, 1)), -1),
    lambda xp, a: xp.broadcast_to(a[:, :1], (5, 2, 3, 4)),
    lambda xp, a: xp.broadcast_to(a, (3, 4)),
    lambda xp, a: xp.concat([a, a[0]], axis=None),
    lambda xp, a: xp.concat([a, a[0]]),
    lambda xp, a: xp.where(a > 9, a, 0.5),
]


@pytest.mark.parametrize("function", FUNCTIONS)
def test_creation_and_manipulation(session, function):
    agree(function, np.arange(24).reshape(2, 3, 4))


GRID = np.arange(24).reshape(2, 3, 4)
KEYS = [
    *(1, -1, (), ..., None, True, False, [], [1, 1, 0], (1, 2, 3), np.array(1), np.array([1], "uint8"), range(2)),
    *(np.s_[::-1, 1:, ::2], np.s_[5:, -99:99], np.s_[..., None, 1], np.s_[0, :, [1, 2]], np.s_[:, [[0], [2]], [1, 3]]),
    *(np.s_[[0, 1], ..., [1, 2]], np.s_[[0], None, [1]], np.s_[:, [0], ..., [1]], np.s_[0, True], np.s_[:, True, [1]]),
    *(GRID % 3 == 0, GRID < 0, GRID[..., 0] > 5, np.s_[:, GRID[0] > 5], np.s_[[True, False], :, 1], np.array(True)),
    *(np.zeros(0, bool), np.s_[:, np.zeros(0, bool)]),
    *(2, (0, 0, 0, 0), (..., ...), np.s_[::0], ([0, 1], [0, 1, 2]), np.array([0, -3]), np.array([0.0]), "a"),
]


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
@pytest.mark.parametrize("resident", [False, True])
def test_indexing_and_item_assignment(session, key, resident):
    def key_in(xp):
        parts = key if type(key) is tuple else (key,)
        parts = tuple(xp.asarray(part) if resident and isinstance(part, np.ndarray) else part for part in parts)
        return parts if type(key) is tuple else parts[0]

    def assigned(xp, a, value):
        a[key_in(xp)] = value(a[key_in(xp)])
        return a

    agree(lambda xp, a: a[key_in(xp)], GRID)
    for value in (lambda old: -1), (lambda old: 2.5), (lambda old: -old), (lambda old: old / 2), (lambda old: [7]):
        if np.ndim(value(0)) == 0 or key is not KEYS[9]:  # NumPy's versions differ on a list for one element
            agree(assigned, GRID.copy(), value)


@pytest.mark.parametrize("value", [np.int64(300), np.float64(-300.5), np.float32("nan"), np.int64(-7), np.array(300)])
def test_storing_a_numpy_scalar_checks_its_range(session, value):
    def stored(xp, a):
        a[1:] = value
        return a

    agree(stored, sample((3,), "int8"))
