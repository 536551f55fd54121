"""Names, signatures, scalars, waits and the switch."""

import inspect
import io
import pickle

import numpy
import pandas
import pytest
import xarray

import tensorwire as tw
import tensorwire.numpy as np

NAMES = [(module, name) for module in (np, np.linalg, np.fft) for name in module.__all__]
# NumPy writes these in C, or takes `*args`, and names their positional parameters another way.
RENAMED = {"arange", "einsum", "matmul", "vecdot", "matvec", "vecmat", "load", "errstate", "clip", "tensordot"}


def counterpart(module):
    return getattr(numpy, module.__name__.rpartition(".")[2], numpy)


def positional(function):
    return [p.name for p in inspect.signature(function).parameters.values() if p.kind <= p.VAR_POSITIONAL]


@pytest.mark.parametrize(("module", "name"), NAMES, ids=[name for _, name in NAMES])
def test_a_function_takes_numpys_arguments_in_numpys_order(module, name):
    ours, theirs = getattr(module, name), getattr(counterpart(module), name, None)
    if not inspect.isfunction(ours) or theirs is None or name in RENAMED or "args" in positional(ours):
        return
    assert ours.__doc__
    if name != "fromstring":
        assert positional(ours) == positional(theirs)
        keywords = {p.name for p in inspect.signature(theirs).parameters.values() if p.kind is p.KEYWORD_ONLY}
        assert keywords - {"ndmax", "like"} <= inspect.signature(ours).parameters.keys()


def test_every_nan_function_and_set_function_is_there():
    family = {
        name for name in numpy.__all__ if name.startswith(("nan", "unique")) or name.endswith(("1d", "stack", "split"))
    }
    assert family - {"poly1d"} <= set(np.__all__)
    assert set(numpy.fft.__all__) <= set(np.fft.__all__) and set(numpy.linalg.__all__) <= set(np.linalg.__all__)


@pytest.mark.parametrize(
    ("lookup", "advice"),
    [
        (lambda: tw.array, "write np.array"),
        (lambda: tw.median, "import tensorwire.numpy as np"),
        (lambda: tw.linalg.lstsq, "write np.linalg.lstsq"),
        (lambda: tw.random.default_rng, "write np.random.default_rng"),
        (lambda: np.busday_count, r"call NumPy's own on x.get\(\)"),
        (lambda: np.random.zipf, "call NumPy's own"),
        (lambda: np.ma, "use NaN"),
        (lambda: np.meen, "did you mean mean"),
    ],
)
def test_a_missing_name_says_what_to_do(lookup, advice):
    with pytest.raises(AttributeError, match=advice):
        lookup()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.ravel(x, "K"),
        lambda x: np.sort(x, order="age"),
        lambda x: np.errstate(divide="raise"),
        lambda x: np.pad(x, 1, print),
        lambda x: np.load("x.npy", mmap_mode="r+"),
        lambda x: np.subtract.reduce(x, where=x > 0, initial=0),
        lambda x: np.add(x, 0.5, out=x),
        lambda x: np.add(x, x, signature="ii->i"),
        lambda x: np.array(numpy.ones(2), copy=False),
        lambda x: x.astype(np.int8, casting="safe"),
    ],
)
def test_an_argument_that_cannot_be_honoured_raises(call):
    with pytest.raises((TypeError, ValueError, NotImplementedError)):
        call(np.ones((2, 2), int))


def test_dtypes_can_be_called_and_compared():
    x = np.float32([1, 2])
    assert x.dtype == np.float32 == numpy.float32 and np.float32 == x.dtype != np.float64
    assert type(np.float32(1.5)) is numpy.float32 and np.int8(x).dtype == "int8"
    assert np.issubdtype(x.dtype, np.floating) and not np.issubdtype(np.int8, np.floating)
    assert isinstance(x, np.ndarray) and isinstance(x[0], np.floating) and not isinstance(x, np.floating)
    assert np.finfo(np.float32).eps == 2**-23 and {numpy.float32: 1}[np.float32] == 1
    assert pickle.loads(pickle.dumps(np.add)) is np.add
    assert type(x.get()) is type(np.asnumpy(x)) is numpy.ndarray


def scalars(np):
    total = np.arange(4).sum()
    before, zero = total, np.zeros(())
    total /= 4
    alias = zero
    zero += 1
    counts = {}
    for label in np.array([1, 1, 2]) * 1:
        counts[label] = counts.get(label, 0) + 1
    return f"{before} {total} {alias} {counts[1]} {[0] * before} {np.isscalar(total)} {np.eye(2)} {np.arange(2000)}"


def test_scalars_behave_and_print_as_numpys():
    assert scalars(np) == scalars(numpy)


def test_the_released_namespace_keeps_its_mutable_0d_tensors():
    x = tw.arange(4)
    np.asarray(x), np.sum(x), np.atleast_1d(x)
    total = alias = x.cumsum().prod()
    total += 1
    assert alias is total and str(total).startswith("Tensor(") and hash(total) == object.__hash__(total)


def test_a_scalar_is_one_under_jit_too():
    @tw.jit
    def bumped(count):
        count += 1
        return count

    scalar, tensor = np.ones(2).sum(), tw.ones(2).sum()
    assert np.isscalar(bumped(scalar)) and not np.isscalar(bumped(tensor))
    assert (scalar.item(), tensor.item()) == (2, 3)


def test_common_functions_neither_wait_nor_download(connected):
    x = np.random.default_rng(0).normal(size=(50, 4))
    before = connected.stats().round_trips
    np.median(x), np.percentile(x, [5, 95], 0), np.histogram(x, 5, (-1, 1)), np.cov(x.T), np.interp(x, x[0], x[1])
    np.add.at(x, ([0, 0], 1), 1), np.gradient(x), np.triu_indices(9), np.random.poisson(3, 9), np.delete(x, [1, 2], 0)
    assert connected.stats().round_trips == before


def test_an_error_that_numpy_raises_at_once_can_be_caught():
    with pytest.raises(np.linalg.LinAlgError):
        np.linalg.inv(np.zeros((2, 2)))
    with pytest.raises(np.exceptions.AxisError):
        np.sum(np.ones(2), 1)
    with pytest.raises(ValueError, match="infs or NaNs"):
        tw.jit(np.asarray_chkfinite)(np.array([np.nan])).get()


def test_files_are_numpys(tmp_path):
    x = np.arange(6.0).reshape(2, 3)
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "x.npz", x=x, names=["a", "b"])
    np.savetxt(text := io.StringIO(), x, delimiter=",")
    with np.load(tmp_path / "x.npz") as stored:
        assert stored["names"].tolist() == ["a", "b"]
        loaded = [stored["x"], np.load(tmp_path / "x.npy"), np.loadtxt(io.StringIO(text.getvalue()), delimiter=",")]
    assert all(isinstance(y, np.ndarray) and np.array_equal(x, y) for y in loaded)
    np.testing.assert_equal(x, numpy.load(tmp_path / "x.npy"))


CALLS = [
    numpy.median,
    numpy.linalg.norm,
    numpy.add.reduce,
    lambda x: numpy.fmax(x, 1),
    lambda x: numpy.argpartition(x, 0),
]
CALLS += [lambda x: numpy.take(x, [9], mode="clip"), lambda x: numpy.concatenate([x, numpy.ones(1)]), numpy.fft.fft]


@pytest.mark.parametrize("call", CALLS)
def test_numpys_own_functions_go_to_the_server_only_with_the_switch(call):
    x = tw.asarray([0.0, 3, 4])
    expected = call(x)
    assert not isinstance(expected, tw.Tensor) and not hasattr(x, "__array_function__")
    with np.dispatch(), tw.profile() as profile:
        found = call(x)
    assert isinstance(found, tw.Tensor) and not profile.downloads and not hasattr(x, "__array_function__")
    numpy.testing.assert_allclose(found.numpy(), expected)


def test_xarray_keeps_its_data_on_the_server():
    data = numpy.where(numpy.eye(3, 4), numpy.nan, numpy.arange(12.0).reshape(3, 4))

    def analysed(values):
        field = xarray.DataArray(values, dims=("time", "x"))
        anomaly = field - field.mean("time")
        others = [field.rolling(x=2).mean(), field.quantile([0.1, 0.5], "x"), field.differentiate("x")]
        return [
            *others,
            field.median("x"),
            anomaly.std("time"),
            field.max(),
            field.sum("x"),
            field.fillna(0).cumsum("x"),
        ]

    with np.dispatch(), tw.profile() as profile:
        found = analysed(tw.asarray(data))
    assert not profile.downloads
    for ours, theirs in zip(found, analysed(data)):
        numpy.testing.assert_allclose(ours.data.numpy(), theirs.data)


def test_a_profile_lists_each_implicit_download():
    x = tw.ones(256)
    with np.dispatch(), tw.profile() as profile:
        x.numpy()
        numpy.packbits(x > 0)
    ((line, nbytes),) = profile.downloads
    assert line.startswith(__file__) and nbytes == 256
    assert "256 B" in str(profile) and "numpy.packbits" in str(profile)


HABITS = [
    "t = np.arange(1990, 2025, dtype='f4'); r = np.linalg.lstsq(np.c_[t, t * 0 + 1], 2 * t + 5)[0].round(2)",
    "s = pandas.Series([1, np.nan, 3]); r = np.mean(s), np.std(s), np.argmax(s), np.log(s).diff().count()",
    "r = (np.ones(2, 'f4') * np.random.rand()).dtype, np.full(2, 250, 'u1') + np.random.randint(10, 11)",
    "r = type(np.random.default_rng(0).gamma(2)), type(np.random.choice(3)), type(np.random.poisson())",
    "r = np.random.Generator(np.random.PCG64(1)).random(2).shape",
    "y = np.array([2j + 4])[0].real; r = [y]; y /= 2",
    "r = [pickle.loads(pickle.dumps(np.ones(2)))[0]]; y = r[0]; y += 1",
    "labels = np.array(['b', 'a'])[np.array([0, 1, 0])]; r = labels, np.unique(labels, return_inverse=True)[1]",
    "r = np.where(np.arange(2) > 0, 'yes', 'no'), {'mean': np.arange(3).mean()}",
    "r = np.fromiter(np.arange(3), float)",
]


@pytest.mark.parametrize("code", HABITS)
def test_a_habit_prints_what_it_does_with_numpy(code):
    def printed(np):
        exec(code, names := {"np": np, "pandas": pandas, "pickle": pickle})
        return list(map(str, names["r"]))

    assert printed(np) == printed(numpy)


def test_an_initial_value_that_does_not_fit_is_refused():
    for x, initial in (np.array([1]), np.inf), (np.uint8([1]), -1):
        with pytest.raises(OverflowError):
            x.min(initial=initial)


def test_an_element_that_where_leaves_out_gets_no_gradient():
    _, g = tw.value_and_grad(lambda x: np.divide(1, x, out=np.zeros(2), where=x != 0).sum())(np.array([0.0, 2]))
    assert g.tolist() == [0, -0.25]


def test_a_call_that_cannot_go_to_the_server_still_downloads():
    with np.dispatch():
        numpy.copyto(host := numpy.zeros(2), tw.ones(2))
    assert host.tolist() == [1, 1]


def test_least_squares_with_a_gradient_finds_the_rank_of_float32():
    draw = numpy.random.default_rng(0)
    a, b = draw.normal(size=(20, 3)).astype("f4")[:, [0, 1, 2, 0]], draw.normal(size=20).astype("f4")
    leaf = tw.asarray(b)
    leaf.stop_gradient = False
    solution, _, rank, values = np.linalg.lstsq(a, leaf)
    assert rank == 3 and solution.dtype == values.dtype == numpy.float32
    numpy.testing.assert_allclose(solution.numpy(), numpy.linalg.lstsq(a, b)[0], rtol=1e-5)


def test_a_ufunc_on_pandas_data_keeps_its_casting_rule():
    assert np.add(pandas.Series([1.5]), 1, dtype=int, casting="unsafe").tolist() == [2]
