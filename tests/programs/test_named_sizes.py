"""Sizes with names: formulas against plain integers, and programs against eager code at several sizes."""

import operator
import random
import warnings

import numpy as np
import pytest

import tensorwire as tw
from gradients.finite_differences import leaves
from gradients.rule_samples import COMPOSED, OP_SAMPLES
from tensorwire import nn, static
from tensorwire.static import data, program_guard
from tensorwire_shared import formulas, wire
from tensorwire_shared.ops.indexing import selected

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
OPERATIONS += [formulas.smaller, formulas.larger]
POINTS = [{"a": a, "b": b} for a in (0, 1, 2, 3, 7, 40) for b in (0, 1, 5, 12)]


def expression(rng, depth):
    if not depth or rng.random() < 0.2:
        leaf = rng.choice(["a", "b", rng.randint(-4, 6)])
        return lambda values: values.get(leaf, leaf)
    operation, left, right = rng.choice(OPERATIONS), expression(rng, depth - 1), expression(rng, depth - 1)
    return lambda values: operation(left(values), right(values))


def test_a_formula_agrees_with_integers_and_what_it_proves_is_true():
    rng, names, checked = random.Random(0), {name: formulas.named(name) for name in "ab"}, 0
    for _ in range(1500):
        compute = expression(rng, 3)
        try:
            size = compute(names)
        except (ZeroDivisionError, tw.InvalidArgumentError):
            continue
        assert formulas.from_wire(wire.unpack(wire.pack(formulas.to_wire(size)))) == size
        for point in POINTS:
            try:
                expected = compute(point)
            except ZeroDivisionError:
                continue
            assert formulas.at(size, point) == expected == eval(repr(size), dict(point)), size
            assert (expected >= 0 or not size >= 0) and (expected < 3 or not size < 3), size
            checked += 1
    assert checked > 20_000


def test_the_length_of_any_slice():
    a, b = formulas.named("a"), formulas.named("b")
    bounds = [None, 0, 2, -3, b, -b, b - 2, a // 2, 2**63 - 1]
    for entry in ((start, stop, step) for start in bounds for stop in bounds for step in (None, 2, -1, -3, b + 1)):
        (length,) = selected((a,), (entry,), ())
        for point in POINTS:
            assert formulas.at(length, point) == len(range(point["a"])[slice(*formulas.at(entry, point))])


TABLE = np.arange(60.0).reshape(20, 3)


def written(x, b, n):
    y = tw.zeros((b, 2 * n))
    y[:, n:] = x
    y.reshape(b, 2, n)[:, 0, : n // 2] += 1
    return y


USES = {
    "reshape": lambda x, b, n: x.reshape(b * n, 1).reshape(n, -1),
    "arange": lambda x, b, n: x * tw.arange(n) + tw.arange(b, 0, -1)[:, None] + tw.arange(0.0, n),
    "broadcast_to": lambda x, b, n: tw.broadcast_to(x[:, None], (b, n + 1, n)),
    "a table's first rows": lambda x, b, n: x[..., None] + tw.asarray(TABLE)[:n],
    "slices": lambda x, b, n: tw.concat([x[:, n // 2 :], x[:, : n - 1], x[:, n - 1 :: -2], x[:, -n:]], axis=1),
    "an index": lambda x, b, n: x[b - 1] * x[0, n // 2],
    "pad": lambda x, b, n: tw.pad(x, ((0, b), (n // 2, -n % 4)), constant_values=n),
    "pad by reflection": lambda x, b, n: tw.pad(x, ((0, 0), (0, n - 1)), "reflect"),
    "a scalar": lambda x, b, n: x / n + b * x - n**0.5 + x / tw.sqrt(n + 1) + (1 / n) * x + x.size,
    "creation": lambda x, b, n: x @ (tw.eye(n) + tw.full((n, n), b) + tw.tril(tw.ones((n, n)), k=1 - b)),
    "linspace": lambda x, b, n: x * tw.linspace(0, b, n),
    "tile, repeat and roll": lambda x, b, n: tw.roll(tw.repeat(tw.tile(x, (n, 1)), b, axis=1), n // 2, 1),
    "windows": lambda x, b, n: nn.avg_pool2d(x[None, None], (1, n)) + nn.max_pool2d(x[None, None], (b, 1)),
    "convolution": lambda x, b, n: nn.conv1d(x[:, None], tw.ones((2, 1, 3)), padding=n, stride=2),
    "resizing": lambda x, b, n: nn.interpolate(x[None], size=2 * n + 1, mode="linear"),
    "top_k": lambda x, b, n: tw.top_k(x, (n + 1) // 2).values,
    "transforms": lambda x, b, n: abs(tw.fft.fftshift(tw.fft.rfft(x, 2 * n), 1)) * tw.fft.rfftfreq(2 * n),
    "attention": lambda x, b, n: nn.scaled_dot_product_attention(x, x, x),
    "writes through views": written,
    "a branch": lambda x, b, n: static.cond(n > 4, lambda: x * n, lambda: x + tw.arange(n)),
    "gathering": lambda x, b, n: tw.tensordot(x, x[..., None], ([1], [1])) * tw.prod(x) * tw.mean(x),
}


@pytest.mark.parametrize("name", USES)
def test_a_size_works_as_a_number_does_and_so_do_gradients(session, program, name, tmp_path):
    with program_guard(program):
        x = data("x", ("batch", "length"))
        x.stop_gradient = False
        y = USES[name](x, *x.shape)
        program.output("y", y)
        program.output("g", static.gradients(tw.sum(tw.sin(y)), x)[0])
    program.save(tmp_path / "p.twp")
    for each in program, static.Program.load(tmp_path / "p.twp"):
        for shape in (2, 7), (1, 1), (3, 4):
            (given,) = leaves([np.random.default_rng(0).uniform(0.5, 1.5, shape)])
            expected = USES[name](given, *shape)
            found = static.Executor().run(each, {"x": given.numpy()}, ["y", "g"])
            np.testing.assert_allclose(found[0], expected.numpy(), strict=True, atol=1e-12)
            np.testing.assert_allclose(found[1], tw.grad(tw.sum(tw.sin(expected)), given)[0].numpy(), atol=1e-9)
    assert formulas.at(y._value.spec.shape, {"batch": 3, "length": 4}) == expected.shape


# Some of their samples, or their gradients, choose what to compute by a size, and so refuse a named one.
NEED_NUMBERS = """
    attention attention_backward convolution convolution_backward convolve cross cumulative_prod increment matrix_norm
    pinv qr repeat svd svdvals unique_all views
"""


@pytest.mark.parametrize("name", sorted({*OP_SAMPLES, *COMPOSED}))
def test_every_gradient_with_every_size_named(session, name):
    def loss(fn, inputs):
        return sum(tw.sum(abs(y + 3) ** 2) for y in tw.tree.flatten(fn(*inputs))[0])

    for fn, arrays in OP_SAMPLES.get(name) or COMPOSED[name]:
        inputs = leaves(arrays)
        expected = tw.to_numpy(tw.grad(loss(fn, inputs), inputs, allow_unused=True))
        try:
            with program_guard(static.Program()) as program:
                fed = [data(f"x{i}", [f"n{i}_{k}" for k in range(x.ndim)], x.dtype) for i, x in enumerate(arrays)]
                for x in fed:
                    x.stop_gradient = False
                gradients = static.gradients(loss(fn, fed), fed)
        except tw.InvalidArgumentError:
            assert name in NEED_NUMBERS.split()
            continue
        for found, wanted in zip(static.Executor().run(program, dict(zip(program.feeds, arrays)), gradients), expected):
            if wanted is not None:
                np.testing.assert_allclose(found, wanted, rtol=1e-8, atol=1e-9)


def test_sizes_print_and_simplify(program):
    with program_guard(program):
        ids = data("ids", ("batch", "length"), "int64")
        batch, length = ids.shape
        assert str(ids.reshape(-1, 1, length).shape) == "(batch, 1, length)"
        assert str(tw.concat([ids, ids[:, :0], ids], 1).shape[1] // 2 + 1) == "length + 1"
        assert ids.shape == (ids + 1).shape == (batch, 2 * length - length)
        assert length - length == 0 and length >= 0 and length + 1 != length
    assert "int64[batch, length] = data('ids')" in str(program)


@pytest.mark.parametrize("use", [lambda n: n > 4, lambda n: n == 4, lambda n: n % 2, range, int, lambda n: max(n, 3)])
def test_python_cannot_branch_on_a_size(program, use):
    with program_guard(program), pytest.raises(tw.ProgramError, match="cond"):
        bool(use(data("x", ("length",)).shape[0]))


def test_feeds_that_disagree_are_named(run, program):
    with program_guard(program):
        x, y = data("x", ("batch", 2)), data("y", "batch")
        z = data("z", (2 * x.shape[0] + 1,))
        total, count = x[:, 0] + y + tw.sum(z), tw.arange(x.shape[0])
    with pytest.raises(tw.ProgramError, match="'batch' is 3 in the feed 'x', but 1 in the feed 'y'"):
        run(total, x=np.ones((3, 2)), y=[1], z=np.ones(7))
    with pytest.raises(tw.ProgramError, match=r"'z' has a size of 4 where it must have 2 \* batch \+ 1"):
        run(count, z=np.ones(4))
    with pytest.raises(tw.ProgramError, match="need the size 'batch'"):
        run(count)
    assert run(count, z=np.ones(5)) == [[0, 1]]
    assert run(total, count, x=np.ones((0, 2)), y=[], z=[1]) == [[], []]


def test_a_size_belongs_to_its_program(session, program):
    with program_guard(program):
        (length,) = data("x", ("length",)).shape
    with program_guard(static.Program()), pytest.raises(tw.ProgramError, match="another program"):
        tw.zeros(length)
    with pytest.raises(tw.ProgramError, match="known only when the program runs"):
        tw.zeros(length)
    with pytest.raises(tw.InvalidArgumentError, match="named like a variable"), program_guard(program):
        data("y", ("3",))


def test_reading_a_size_of_none_warns_once(program):
    with program_guard(program), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        x = data("x", (None, 2))
        assert (x.shape == (None, 2), x.shape[1], x.shape[1:], tw.mean(x @ np.eye(2)).shape) == (True, 2, (2,), ())
        assert not caught
        rows, _ = x.shape
        assert rows is x.shape[0] is None
    assert [("give it a name" in str(each.message), each.filename) for each in caught] == [(True, __file__)]


def test_only_a_program_with_names_needs_the_new_format(session, tmp_path):
    for shape, version in ((None, 2), 1), (("batch", 2), 2):
        with program_guard(static.Program()) as program:
            program.output("y", data("x", shape) + 1)
        program.save(tmp_path / "p.twp")
        assert wire.unpack((tmp_path / "p.twp").read_bytes())["version"] == version


def test_a_size_is_no_key_of_a_set(session):
    with static.program_guard(static.Program()), pytest.raises(tw.ProgramError, match="known only when"):
        assert static.data("x", ("n",)).shape[0] not in {1, 2}


def test_numpys_integers_and_minimum_keep_a_size(session):
    with static.program_guard(program := static.Program()):
        x = static.data("x", ("n",))
        fetches = [x[: np.int64(1) + x.shape[0] // 2], tw.zeros(np.minimum(x.shape[0], 2))]
    for length, expected in (1, [1, 1]), (6, [4, 2]):
        assert list(map(len, static.Executor().run(program, {"x": np.ones(length)}, fetches))) == expected
