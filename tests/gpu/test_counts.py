"""What a real server asks of a GPU, counted with real CuPy over the null runtime. No value is computed."""

import functools
import re

import httpx
import numpy as np
import pytest
from null_child import needs_null_cuda, null_server

import tensorwire as tw
from tensorwire import nn
from tensorwire.tensor.dispatch import apply
from tensorwire_shared.attributes import OPERAND
from tensorwire_shared.instructions import Describe

pytestmark = needs_null_cuda
MULTIPROCESSORS = 132
MIB = 1 << 20


@pytest.fixture(scope="module")
def device():
    with null_server("--kernels", "plain") as running:
        yield running


@pytest.fixture
def asked(device):
    """Gives what a piece of work asks of the device, up to but not including the read of its result."""
    server, events = device
    with tw.connect(server.url) as session:

        def count(work):
            tw.synchronize()
            events.read()
            result, last = work(), tw.asarray(0, device="cpu")
            session.ask([Describe(next(session.ids), last._value.id)])  # waits for the batch, but for no device
            del result
            return events.read()

        yield count


def allocated(events):
    return sum(int(nbytes) for (nbytes,) in events["allocate"])


def names(events, kind):
    return [name for name, *_ in events[kind]]


def assign(x, key, value):
    x[key] = value


CHECKED = {
    "getitem": lambda x, i: x[i, i],
    "getitem by one position": lambda x, i: x[i[0]],
    "take": lambda x, i: tw.take(x, i, axis=1),
    "take_along_axis": lambda x, i: tw.take_along_axis(x, i[None], axis=0),
    "embedding": lambda x, i: nn.embedding(i, x),
    "cross_entropy": lambda x, i: nn.cross_entropy(x, i),
    "setitem": lambda x, i: assign(x, (i, i), 1.0),
    "scatter_add": lambda x, i: apply("scatter_add", x, x, i, index=(OPERAND,)),
    "pow": lambda x, i: i**i,
    "repeat_positions": lambda x, i: apply("repeat_positions", i + 1, total=8),
    "inv": lambda x, i: tw.linalg.inv(x),
    "cholesky": lambda x, i: tw.linalg.cholesky(x),
    "solve, small": lambda x, i: tw.linalg.solve(tw.ones((100, 8, 8)), x),
    "solve, large": lambda x, i: tw.linalg.solve(tw.ones((100, 300, 300)), tw.ones(300)),
}


def test_a_read_is_seen_to_wait(asked):
    assert asked(lambda: tw.ones(3).tolist())["wait"]


@pytest.mark.parametrize("op", CHECKED)
def test_a_check_does_not_wait(asked, op):
    x, i = tw.ones((8, 8)), tw.zeros(8, dtype="int64")
    events = asked(lambda: CHECKED[op](x, i))
    assert not events["wait"]
    assert "check" in names(events, "launch")


@pytest.mark.parametrize("traced", [False, True], ids=["eager", "jit"])
@pytest.mark.parametrize("far_seconds", [0, 60], ids=["far", "near"])
def test_training_on_uploaded_batches_does_not_wait(asked, monkeypatch, traced, far_seconds):
    monkeypatch.setattr("tensorwire.connection.uplink._FAR_SECONDS", far_seconds)
    table, weight = tw.ones((64, 16)), tw.ones((64, 16))
    table.stop_gradient = weight.stop_gradient = False
    optimiser = tw.optim.AdamW([table, weight])

    def step(ids, noise):
        nn.cross_entropy(nn.linear(nn.embedding(ids, table), weight) + noise.mean(), ids).backward()
        optimiser.step()
        optimiser.zero_grad()

    step = tw.jit(step) if traced else step
    events = asked(lambda: [step(tw.asarray(np.arange(64)), tw.asarray(np.ones(MIB, "float32"))) for _ in range(3)])
    assert not events["wait"]
    assert names(events, "launch").count("restore") == 3 * (1 if traced else 4)


def test_a_write_by_an_index_does_not_copy_its_target(asked):
    cache, position = tw.zeros((1001, 1 << 14)), tw.asarray([3])
    events = asked(lambda: assign(cache, position, 1.0))
    assert not events["wait"] and allocated(events) < MIB


@pytest.mark.parametrize("size", [MIB, 20 * MIB])
def test_an_upload_does_not_wait_for_earlier_kernels(asked, size):
    x, uploaded = np.random.default_rng(0).integers(0, 255, size, np.uint8), []
    assert not asked(lambda: (tw.ones(10) + 1, uploaded.append(tw.asarray(x))))["wait"]
    np.testing.assert_array_equal(uploaded[0].numpy(), x)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("shapes", [((512, 768), (768, 640)), ((6, 4, 128, 64), (6, 4, 64, 96))], ids=["2-d", "stacks"])
def test_a_16_bit_product_is_one_call_with_no_copy(asked, shapes, dtype):
    x, y = (tw.ones(shape, dtype=dtype) for shape in shapes)
    events = asked(lambda: x @ y)
    assert names(events, "library") == ["gemmStridedBatchedEx"] and not events["launch"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_broadcast_operand_is_not_copied(asked, dtype):
    x, y = tw.ones((300, 4, 512), dtype=dtype), tw.broadcast_to(tw.ones((512, 500), dtype=dtype), (300, 512, 500))
    events = asked(lambda: x @ y)
    assert len(events["library"]) == 1 and allocated(events) < 4 * MIB


def test_a_narrow_scatter_add_takes_no_wide_copy(asked):
    x, i = tw.zeros(256 * MIB, dtype="int8"), tw.arange(1000)
    events = asked(lambda: apply("scatter_add", x, tw.ones(1000, dtype="int8"), i, index=(OPERAND,)))
    assert not events["wait"] and allocated(events) < 257 * MIB


@pytest.mark.parametrize("shape", [(64, 50_000), (1, 1 << 24)])
def test_top_k_sorts_only_the_winners(asked, shape):
    x = tw.ones(shape)
    events = asked(lambda: tw.top_k(x, 50))
    assert not events["wait"]
    assert {int(size) for name, *_, size in events["library"] if name == "sort"} == {50}
    assert max(int(blocks) for name, blocks in events["launch"] if name == "select_k") >= MULTIPROCESSORS


ONE_LAUNCH = {
    "normal": lambda x: tw.random.normal(x.shape),
    "dropout": lambda x: nn.dropout(x, 0.1),
    "softmax": lambda x: nn.softmax(x, -1),
    "layer_norm": lambda x: nn.layer_norm(x, 2048),
    "a chain": lambda x: 0.5 * x * (1 + tw.tanh(0.8 * (x + 0.04 * x * x * x))),
}


@pytest.mark.parametrize("op", ONE_LAUNCH)
def test_a_generated_loop_is_one_launch_with_no_temporary(asked, op):
    x = tw.ones((2048, 2048))
    events = asked(lambda: ONE_LAUNCH[op](x))
    assert len(events["launch"]) == 1 and not events["wait"]
    assert allocated(events) == x.size * x.dtype.itemsize


@pytest.mark.parametrize(
    ("shape", "total"),
    [((4096, 4096), lambda x: x[:, 1:].sum()), ((1 << 24, 3), lambda x: x.sum(axis=0))],
    ids=["of a slice", "of three columns"],
)
def test_a_sum_fills_the_card(asked, shape, total):
    x = tw.ones(shape)
    launches = asked(lambda: total(x))["launch"]
    assert len(launches) <= 2 and int(launches[0][1]) >= MULTIPROCESSORS


def test_the_first_convolution_of_a_resnet_is_few_calls(asked):
    images, filters = tw.ones((64, 3, 224, 224), dtype="float32"), tw.ones((64, 3, 7, 7), dtype="float32")
    events = asked(lambda: nn.conv2d(images, filters, stride=2, padding=3))
    assert not events["wait"] and len(events["launch"]) + len(events["library"]) <= 140


def test_a_step_of_a_gpt_is_few_calls(asked):
    batch, length, width, heads = 4, 128, 128, 4
    ones = functools.partial(tw.ones, dtype="float32")
    shapes = [(width,), (width,), (3 * width, width), (3 * width,), (width, width), (width,)]
    shapes += [(width,), (width,), (4 * width, width), (4 * width,), (width, 4 * width), (width,)]
    table, layers = ones((512, width)), [list(map(ones, shapes)) for _ in range(12)]
    params = [table, *(param for layer in layers for param in layer)]
    for param in params:
        param.stop_gradient = False
    optimiser = tw.optim.AdamW(params)

    @tw.jit
    def step(ids):
        x = nn.embedding(ids, table)
        for p in layers:
            parts = nn.linear(nn.layer_norm(x, *p[:2]), *p[2:4]).reshape(batch, length, 3, heads, -1)
            mixed = nn.scaled_dot_product_attention(*tw.permute_dims(parts, (2, 0, 3, 1, 4)), is_causal=True)
            x = x + nn.linear(tw.permute_dims(mixed, (0, 2, 1, 3)).reshape(x.shape), *p[4:6])
            x = x + nn.linear(nn.gelu(nn.linear(nn.layer_norm(x, *p[6:8]), *p[8:10])), *p[10:])
        nn.cross_entropy(nn.linear(x, table), ids).backward()
        optimiser.step()
        optimiser.zero_grad()

    ids = tw.zeros((batch, length), dtype="int64")
    step(ids)
    events = asked(lambda: step(ids))
    assert not events["wait"] and len(events["launch"]) + len(events["library"]) <= 1650


def test_an_integer_can_be_divided_by_a_number_that_it_could_not_hold(asked):
    x = tw.ones(3, dtype="int64")
    assert len(asked(lambda: (x / 2**63, tw.atan2(2**63, x)))["launch"]) == 2


def test_a_card_that_is_too_old_is_skipped_unless_it_is_named():
    reason = "cannot use gpu:0: its compute capability is 7.0, and CUDA 13.0 needs 7.5"
    with null_server(places="auto", devices="70,90") as (server, _):
        places = httpx.get(f"{server.url}/v1/info", trust_env=False).json()["places"]
        assert [place["place"] for place in places] == ["gpu:1", "cpu"]
        assert reason in server.log()
        assert re.search(r"kernels on gpu:1: loops, reference \(no ATen: ", server.log())

    with pytest.raises(AssertionError, match=f"did not start: .*{reason}"):
        null_server(places="gpu:0,gpu:1", devices="70,90").__enter__()
