"""The results of a jit function, and of a `cond` in one, share their elements as they do op by op."""

import random
import warnings

import pytest

import tensorwire as tw
from tensorwire.static import cond

# Each keeps the shape (4, 4).
VIEWS = ["{}", "{}", "{}.T", "{}[::-1]", "{}.reshape(2, 8).reshape(4, 4)", "{}[None][i]", "({} * 2)", "{}.detach()"]
PARTS = ["{}", "{}", "{}[1:]", "{}[:, :-1]", "{}[i]", "{}.T[i + 1, ::2]"]


def expression(rng, names, branches):
    if branches and rng.random() < 0.5:
        first, second = (expression(rng, names, branches - 1) for _ in range(2))
        return f"cond({rng.choice('pq')}, lambda: {first}, lambda: {second})"
    return rng.choice(VIEWS).format(rng.choice(names))


def source(rng, branches, writes):
    names, lines = ["a", "b", "c"], []
    for n in range(rng.randint(1, 4)):
        if branches and rng.random() < 0.25:
            pairs = [
                f"lambda: (lambda t: ({expression(rng, ['t'], 0)}, {expression(rng, ['t', 'a'], 0)}))({seed})"
                for seed in (expression(rng, names, 0) for _ in range(2))
            ]
            lines.append(f"v{n}, u{n} = cond({rng.choice('pq')}, {', '.join(pairs)})")
            names.append(f"u{n}")
        else:
            lines.append(f"v{n} = {expression(rng, names, branches)}")
        names.append(f"v{n}")
        if writes and rng.random() < 0.4:
            lines.append(f"{rng.choice(PARTS).format(rng.choice(names))}[...] += {n + 1}")
    results = [rng.choice(PARTS).format(name) for name in rng.choices(names[2:], k=rng.randint(1, 3))]
    return "def fn(a, b, i, p, q):\n    " + "\n    ".join([*lines, f"return [{', '.join(results)}]"])


def story(jit, text, seed):
    """Calls whose results are written to, dropped and passed on."""
    rng, seen = random.Random(seed), []
    pool = [tw.arange(16.0).reshape(4, 4) + 100 * n for n in range(3)]
    names = {"cond": cond, "c": tw.full((4, 4), 7.0)}
    exec(text, names)
    fn = jit(names["fn"])
    for _ in range(4):
        whole = [x for x in pool if x.shape == (4, 4)] + [tw.ones((4, 4)), tw.zeros((4, 4))]
        flags = [tw.asarray(rng.random() < 0.5) for _ in range(2)]
        pool += fn(*rng.sample(whole, 2), tw.asarray(0), *flags)
        del whole
        for _ in range(rng.randrange(3)):
            if len(pool) > 2:
                del pool[rng.randrange(len(pool))]
        for _ in range(rng.randrange(3)):
            rng.choice([*pool, names["c"]])[...] += rng.randint(1, 9)
        seen.append([x.tolist() for x in tw.to_numpy([*pool, names["c"]])])
    return seen


@pytest.mark.parametrize(("branches", "writes"), [(0, False), (0, True), (2, False), (2, True)])
@pytest.mark.parametrize("seed", [*range(30), 122, 232, 341, 363, 409, 719, 822])
def test_random_functions(session, seed, branches, writes):
    text = source(random.Random(seed), branches, writes)
    with warnings.catch_warnings():
        if writes:
            warnings.filterwarnings("ignore", ".* op by op, because it writes to a tensor that shares")
        if branches and (writes or "reshape" in text):
            warnings.filterwarnings("ignore", ".* op by op, because .* a result of cond")
        assert story(tw.jit, text, seed) == story(lambda fn: fn, text, seed), text


def keep_or_double(x, keep):
    return cond(keep, lambda: x, lambda: x * 2)


def test_a_loop_over_a_cond_that_may_return_its_input_never_waits(session):
    step, x, keep = tw.jit(keep_or_double), tw.ones(2), tw.asarray(False)
    for _ in range(20):
        x = step(x, keep)
    x += 1
    assert session.stats().round_trips == 0
    assert (x.tolist(), session.stats().tensors) == ([2**20 + 1] * 2, 2)


def test_a_write_to_one_of_two_that_may_share_waits_once(session):
    x = tw.ones(2)
    y = tw.jit(keep_or_double)(x, tw.asarray(True))
    for _ in range(3):
        y += 1
    assert session.stats().round_trips == 1
    assert x.tolist() == [4, 4]


def test_assigning_the_result_of_a_cond_to_its_input_stays_one_instruction(session):
    step, x = tw.jit(lambda x, keep: tw.assign(keep_or_double(x, keep), x)), tw.ones(1)
    assert [step(x, tw.asarray(keep)).item() for keep in (False, True, False)] == [2, 2, 4]


def test_a_returned_gradient_is_the_gradient(same_as_eager):
    def scenario(jit):
        w = tw.ones(2)
        w.stop_gradient = False
        grad = jit(lambda: ((w * w).sum().backward(), w.grad)[1])()
        grad *= 3
        jit(lambda: w.grad.__imul__(5))()
        return grad, w.grad, grad is w.grad

    assert same_as_eager(scenario)[0].tolist() == [30, 30]


def test_a_returned_broadcast_is_read_only(session):
    wide = tw.jit(lambda x: tw.broadcast_to(x * 2, (2, 2)))(tw.ones(2))
    with pytest.raises(tw.InvalidArgumentError, match="read-only"):
        wide += 1


def test_a_reshape_of_an_argument_is_a_view_only_if_its_strides_allow(same_as_eager):
    def scenario(jit):
        flatten, x = jit(lambda x: x.reshape(-1).__iadd__(1)), tw.zeros((2, 2))
        return [flatten(x), flatten(x.T), flatten(x[:]), x]

    assert same_as_eager(scenario)[-1].tolist() == [[2, 2], [2, 2]]


def test_a_snapshot_of_a_partly_written_tensor_has_storage_of_its_own(same_as_eager):
    def scenario(jit):
        x = tw.zeros(8)
        snapshot = jit(lambda: (x.__setitem__(0, 1), x.detach())[1])()
        snapshot[1] = 2
        return x, snapshot

    assert same_as_eager(scenario)[0].sum().item() == 1
