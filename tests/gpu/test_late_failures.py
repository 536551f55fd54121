"""A place that finds failures late gives the values and errors that the CPU gives, with no wait but at a read."""

import random
import tempfile

import httpx
import numpy as np
import pytest
from null_child import Events

import tensorwire as tw
from servers import serve
from tensorwire import nn
from tensorwire_shared.instructions import Describe

GOOD, BAD = [0, 2, 2], [1, 7, 9]


@pytest.fixture(scope="module")
def late():
    with tempfile.NamedTemporaryFile() as log:
        prelude = "import late_place; late_place.install()"
        flags = "--memory-limit", "64MiB"
        with serve(*flags, places="gpu:0,gpu:1,cpu", in_workers=prelude, env={"LATE_PLACE_LOG": log.name}) as server:
            yield server, Events(log.name)


def outcome(read):
    try:
        return read()
    except tw.TensorwireError as error:
        return type(error), str(error)


def observed(late, place, scenario, *arguments):
    """What the next wait raises, each tensor's value or error, and how often the scenario made the server wait."""
    server, events = late
    with tw.connect(server.url) as session:
        events.read()
        tensors = scenario(lambda x: tw.asarray(x, device=place), *arguments)
        last = tw.zeros(1)
        session.ask([Describe(next(session.ids), last._value.id)], raises=False)  # waits for no device
        waits = len(events.read()["wait"])
        return outcome(tw.synchronize), [outcome(x.tolist) for x in tensors], waits


def grid(put):
    return put(np.arange(15.0).reshape(5, 3) / 4)


def lookups(put, indices):
    x, i = grid(put), put(indices)
    return x[i], x[:, i] + 1, tw.take(x, i, axis=0).T, tw.take_along_axis(x, i[None], axis=0), nn.embedding(i, x), x


def others(put, indices):
    i, singular = put(indices), put(np.diag([1.0, indices == GOOD]))
    solved = tw.linalg.inv(singular), tw.linalg.cholesky(singular), tw.linalg.solve(singular, put([1.0, 2.0]))
    return nn.cross_entropy(grid(put)[:3], i), 2 ** (2 - i), *solved


def chain_of_lookups(put, indices):
    """The second check sees made-up positions, and must not be blamed for them."""
    table = put([50, 1, 2] if indices == BAD else [0, 1, 2])
    first = table[put(indices)]
    return first, grid(put)[first]


def fused_with_sound_values(put, indices):
    x = put(np.arange(3.0))
    looked_up = x[put(indices)]
    sound = x * 2 + 1
    return sound, sound * looked_up + 1, tw.exp(sound)


def writes(put, indices):
    w, total = put(np.arange(3.0)), put(np.ones(3))
    before, step = w + 0, w[put(indices)] + 1
    w -= step * 2
    total += w
    total *= 3
    fresh = before * 2
    fresh += step
    step += 1
    return w, total, fresh, step, fresh + w


def indexed_writes(put, indices):
    a, b, c, d, e = (put(np.arange(30.0).reshape(5, 6)) for _ in range(5))
    i = put(indices)
    a[i, 1] = -1.0
    a[0, 1] += 100
    b[1, :3] = b[2][i]
    c[i] = 5.0
    d.T[i, :2] += 1
    e[...] = e[i].sum()
    return a, b, c, d, e


def training(put, indices, kind, traced):
    weight, bias = grid(put), put(np.zeros(3))
    weight.stop_gradient = bias.stop_gradient = False
    optimiser = {
        "sgd": lambda: tw.optim.SGD([weight, bias], 0.1),
        "momentum": lambda: tw.optim.SGD([weight, bias], 0.1, 0.9),
        "adam": lambda: tw.optim.AdamW([weight, bias], 0.1),
        "lazy": lambda: tw.optim.AdamW([weight, bias], 0.1, lazy=True),
    }[kind]()

    def step(ids, labels):
        optimiser.zero_grad()
        loss = nn.cross_entropy(nn.embedding(ids, weight, sparse=kind in ("sgd", "lazy")) + bias, labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss

    step = tw.jit(step) if traced else step
    losses = [step(put([4, 0, 4]), put(labels)) for labels in (GOOD, indices, GOOD)]
    return weight, bias, *losses


def program_that_writes_first(put, indices):
    cache, a, b, count = put(np.zeros((8, 3))), put([1.0, 2.0]), put([3.0, 4.0]), put(0)

    @tw.jit
    def step(position, i):
        cache[position] = 1.0
        cache[position, 0] += 2.0
        first = a.copy()
        a[...] = b
        b[...] = first
        count[...] = count + 1
        return cache.sum(axis=0)[i]

    return step(put([3]), put(indices)), cache, a, b, count


UNWAITED = [
    lookups,
    others,
    chain_of_lookups,
    fused_with_sound_values,
    writes,
    indexed_writes,
    program_that_writes_first,
]


def crosses_places(put, indices):
    looked_up, host = grid(put)[put(indices)], tw.asarray([0.0, 0.0, 0.0], device="cpu")
    host += looked_up.copy_to("cpu", blocking=False)[0]
    steps = tw.asarray(0, device="cpu")

    @tw.jit
    def step(x, i):
        steps[...] = steps + 1
        return x[i]

    return host, looked_up.copy_to("gpu:1", blocking=False) + 1, step(grid(put), put(indices)), steps


def loops_on_a_lookup(put, indices):
    """With the made-up position 0 this would never end."""

    @tw.jit
    def count(steps, i):
        return tw.static.while_loop(lambda n: n < 5, lambda n: [n + steps[i].min()], [tw.zeros_like(steps[0])])[0]

    steps = put([0, 1, 2])
    return count(steps, put(indices) + (indices == GOOD) * put([1, 0, 0])), count(steps[put(indices)], put([1]))


def overwrites_a_doubted_value(put, indices):
    x = put([1.0, 2.0, 3.0])
    first, second = x[put(indices)], x[put(indices)]
    first[...] = x[put(GOOD)]
    second[...] = x[put(indices)] + 1
    return first, second


def compare(late, scenario, *arguments):
    expected, actual = (observed(late, place, scenario, *arguments) for place in ("cpu", "gpu:0"))
    assert actual[:2] == expected[:2]
    return expected[0], actual[2]


@pytest.mark.parametrize("indices", [GOOD, BAD], ids=["good", "bad"])
@pytest.mark.parametrize("scenario", [*UNWAITED, crosses_places, loops_on_a_lookup, overwrites_a_doubted_value])
def test_the_outcome_is_the_cpu_s(late, scenario, indices):
    raised, waits = compare(late, scenario, indices)
    assert (raised is None) == (indices == GOOD)
    assert raised is None or f"(issued at {__file__}:" in raised[1]
    assert waits == 0 or scenario not in UNWAITED


@pytest.mark.parametrize("indices", [GOOD, BAD], ids=["good", "bad"])
@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("kind", ["sgd", "momentum", "adam", "lazy"])
def test_an_optimiser_step_after_a_bad_label(late, kind, traced, indices):
    raised, waits = compare(late, training, indices, kind, traced)
    assert (raised is None) == (indices == GOOD)
    assert waits == 0 or kind == "lazy"


def drawn(put, seed):
    """Ops on a few vectors, among them more checks than the ring has slots."""
    rng = random.Random(seed)
    values = [put(np.arange(6.0) + n) for n in range(6)]
    for _ in range(150):
        (a, b), n = rng.sample(values, 2), rng.randrange(6)
        positions = put([rng.randrange(6), 6 if rng.random() < 0.03 else 0])
        match rng.randrange(7):
            case 0:
                values[n] = a * 0.5 + b[positions].sum() * 0.1
            case 1:
                a += b * 0.25
            case 2:
                a[positions] = b[1]
            case 3:
                a[:2] -= b[positions] * 0.5
            case 4:
                a *= tw.tanh(b) + a[positions].min() * 0
            case 5:
                values[n] = put(np.arange(6.0))
            case 6:
                values[n] = tw.flip(a).copy()
    return values


@pytest.mark.parametrize("seed", range(12))
def test_drawn_sequences(late, seed):
    (_, expected, _), (_, actual, _) = (observed(late, place, drawn, seed) for place in ("cpu", "gpu:0"))
    assert [x if isinstance(x, list) else x[0] for x in actual] == [
        x if isinstance(x, list) else x[0] for x in expected
    ]


def test_a_shape_or_a_published_value_is_never_made_up(late):
    with tw.connect(late[0].url):
        x = tw.asarray([1.0, 0.0, 3.0])
        with pytest.raises(IndexError, match="index 9"):
            tw.nonzero(x[tw.asarray(BAD)])
        tw.publish("late", x)
        with pytest.raises(IndexError, match="index 9"):
            tw.publish("late", x[tw.asarray(BAD)] + 1)
        assert tw.lookup("late").tolist() == [1, 0, 3]


def test_a_failure_names_its_line_many_batches_later(late):
    with tw.connect(late[0].url):
        x = tw.ones(3)[tw.asarray(BAD)]
        for _ in range(3):
            tw.asarray(np.zeros(1 << 17))
        with pytest.raises(IndexError, match=r"index 9 .*issued at .*test_late_failures.py"):
            x.tolist()


def test_writes_need_no_more_memory_than_on_the_cpu(late):
    with tw.connect(late[0].url):
        large, i = tw.zeros((5 << 20,), dtype="float64"), tw.asarray(GOOD)
        large[i] = 1.0
        large += large[i].sum()
        large.reshape(4, -1)[i] = 0.0
        assert (large[:3].tolist(), large[-1].item()) == ([0, 0, 0], 3)


def test_a_rest_request_gets_its_own_failure(late):
    inputs = [{"dtype": "float32", "shape": [2], "data": [1, 2]}, {"dtype": "int64", "shape": [1], "data": [5]}]
    reply = httpx.post(f"{late[0].url}/v1/ops/take", json={"inputs": inputs, "attrs": {"axis": 0}}, trust_env=False)
    assert "index 5" in reply.json()["error"]["message"]
