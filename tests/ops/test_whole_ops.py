"""Convolution, pooling, resizing and attention: their memory, open sizes, dropout, and what they refuse."""

import numpy as np
import pytest

import tensorwire as tw
from gradients.finite_differences import leaves
from servers import serve
from tensorwire import nn
from tensorwire.tensor.dispatch import apply

pytestmark = pytest.mark.usefixtures("connected")
attend = nn.scaled_dot_product_attention


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


LONG = 4096  # one head's float32 weights would take 64 MiB


@pytest.fixture(scope="module")
def small_server():
    with serve("--memory-limit", "32MiB") as running:
        yield running


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "attn_mask": np.arange(LONG) % 3 == 0},
        {"attn_mask": normal(LONG).astype("float32")},
        {"is_causal": True, "dropout_p": 0.5},
    ],
    ids=["plain", "causal and masked", "learnt mask", "dropout"],
)
def test_long_attention_and_its_gradients_fit_in_less_than_its_weights(small_server, options):
    with tw.connect(small_server.url):
        inputs = leaves(
            [x.astype("float32") for x in (normal(2, LONG, 16), normal(1, LONG, 16), np.ones((1, LONG, 8)))]
        )
        if getattr(options.get("attn_mask"), "dtype", None) == "float32":
            inputs, options = [*inputs, *leaves([options["attn_mask"]])], {}
        out = attend(*inputs, enable_gqa=True, **options)
        grads = tw.to_numpy(tw.grad(out, inputs))
        assert out.mean().item() == pytest.approx(1, abs=0.01)
        assert grads[2].sum() == pytest.approx(out.sum().item(), rel=1e-4)
        with pytest.raises(MemoryError):
            apply("attention_weights", *inputs[:2], scale=1.0).numpy()


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 3, 5, 4), (3, 6, 4), (2, 1, 1, 6, 2)),
        ((2, 700, 4), (2, 600, 4), (600, 3)),
        ((3, 5, 200, 2), (200, 2), (200, 2)),
    ],
)
def test_attention_drops_what_dropout_would_drop_from_its_weights(shapes, is_causal):
    def composed(query, key, value):
        return nn.dropout(apply("attention_weights", query, key, scale=0.5, is_causal=is_causal), 0.3) @ value

    def whole(*inputs):
        return attend(*inputs, dropout_p=0.3, is_causal=is_causal, scale=0.5)

    inputs, results = leaves([normal(*shape, seed=n) for n, shape in enumerate(shapes)]), []
    for fn in composed, whole, tw.jit(whole):
        tw.random.seed(5)
        out = fn(*inputs)
        results.append(tw.to_numpy([out, *tw.grad(out * out, inputs)]))
    for found in results[1:]:
        for one, other in zip(found, results[0]):
            np.testing.assert_allclose(one, other, atol=1e-10)


def test_attention_in_a_loop_drops_afresh_in_each_iteration():
    def twice(x):
        def body(n, previous, latest):
            return n + 1, latest, attend(x, x, x, dropout_p=0.5)

        return tw.static.while_loop(lambda n, *_: n < 2, body, (tw.zeros((), dtype="int64"), x, x))[1:]

    first, second = tw.to_numpy(tw.jit(twice)(tw.asarray(normal(8, 4))))
    assert not np.allclose(first, second)


@pytest.mark.parametrize("value", [np.arange(10).reshape(5, 2), normal(5, 2) * (1 + 2j)], ids=["integer", "complex"])
def test_attention_takes_values_of_any_dtype(value):
    query, key = normal(3, 4), normal(5, 4)
    np.testing.assert_allclose(attend(query, key, value), attend(query, key, np.eye(5)).numpy() @ value)


def network(x, kernel, back):
    features = nn.max_pool2d(tw.tanh(nn.conv2d(x, kernel, padding=1)), 3, 2, 1)
    features = nn.avg_pool2d(nn.conv_transpose2d(features, back, stride=2), 2, 1)
    features = nn.interpolate(features, scale_factor=1.5, mode="bilinear", recompute_scale_factor=True)
    tokens = nn.adaptive_avg_pool2d(features, (None, 4)).to_layout("NCHW")
    return tw.sum(tw.sin(attend(tokens, tokens[:, :1], tokens[:, 1:], is_causal=True, enable_gqa=True)))


def penalty_gradients(x, kernel, back, first=None):
    inputs = [x, kernel, back]
    grads = first(*inputs) if first else tw.grad(network(*inputs), inputs, create_graph=True)
    return list(tw.grad(sum(tw.sum(g * g) for g in grads), inputs))


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_second_derivatives_with_every_size_of_the_images_left_open(layout):
    weights, program = leaves([normal(3, 2, 3, 3), normal(3, 2, 2, 2)]), tw.static.Program()

    def gradients(x, *weights):
        return tw.grad(network(x.to_layout(layout), *weights), [x, *weights], create_graph=True)

    with tw.static.program_guard(program):
        x = tw.static.data("x", (None, 2, None, None), "float64")
        x.stop_gradient = False
        fetches = penalty_gradients(x, *weights, gradients)
    for images in normal(1, 2, 6, 5), normal(3, 2, 4, 7):
        found = tw.static.Executor().run(program, feed={"x": images}, fetch_list=fetches)
        for fetched, eager in zip(found, penalty_gradients(*leaves([images]), *weights), strict=True):
            np.testing.assert_allclose(fetched, eager, rtol=1e-7, atol=1e-8)


def test_a_jit_function_that_takes_gradients_can_be_differentiated():
    inputs = leaves([normal(2, 2, 6, 5), normal(3, 2, 3, 3), normal(3, 2, 2, 2)])
    inside = tw.jit(lambda *xs: tw.grad(network(*xs), list(xs), create_graph=True))

    def outside(*xs):
        return tw.grad(tw.jit(network)(*xs), list(xs), create_graph=True)

    for first in inside, outside:
        for found, eager in zip(penalty_gradients(*inputs, first), penalty_gradients(*inputs), strict=True):
            np.testing.assert_allclose(found, eager, rtol=1e-7, atol=1e-8)


def test_a_window_that_is_mostly_padding_gives_its_gradient_to_the_image():
    (x,) = leaves([np.full((1, 1, 1, 2), -np.inf)])
    assert tw.grad(nn.max_pool2d(x, 3, 1, 2), x)[0].tolist() == [[[[9, 3]]]]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: nn.conv2d(x, x[:1, :, :2, :2], padding=1),
        lambda x: nn.conv_transpose2d(x, x[0, :, None], x[0, 0, :1, 0], stride=2),
        lambda x: nn.max_pool2d(x, 2) + nn.avg_pool2d(x, 2),
        lambda x: nn.interpolate(x, (3, 9), mode="bicubic") + nn.adaptive_avg_pool2d(x, 1),
        lambda x: attend(x, x, x, x[:, :1, :1], is_causal=True),
    ],
)
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, ::-1, ::2],
        lambda x: x[..., :4].mT,
        lambda x: tw.broadcast_to(x[:1, :, :1, :4], (2, 3, 4, 4)),
        lambda x: tw.broadcast_to(x[:, :1, :, :1], (2, 3, 4, 4)),
    ],
)
def test_strided_operands_give_what_dense_ones_do(fn, view):
    strided = view(*leaves([normal(2, 3, 4, 8).astype("float32")]))
    results = [[fn(x), *tw.grad(tw.sum(fn(x)), x)] for x in (strided, *leaves([strided.numpy()]))]
    for one, other in zip(*tw.to_numpy(results)):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4)


def test_a_stride_too_large_for_32_bits():
    x = normal(2, 1, 3, 3).astype("float32")
    for out in nn.conv2d(x, np.ones((1, 1, 1, 1), "float32"), stride=1 << 40), nn.max_pool2d(x, 1, 1 << 32):
        assert out.tolist() == x[:, :, :1, :1].tolist()


@pytest.mark.parametrize("position", [-1, 10])
@pytest.mark.parametrize("count", [2, 4096])
def test_the_gradient_of_an_embedding_checks_its_ids(position, count):
    ids = np.zeros(count, int)
    ids[-1] = position
    with pytest.raises(IndexError, match=str(position)):
        apply("embedding_backward", ids, tw.ones((count, 64)), rows=10).numpy()


@pytest.mark.parametrize("index", [-(1 << 40), 1 << 40])
def test_an_index_outside_the_image_is_refused_or_adds_nothing(index):
    g, x = np.ones((1, 1, 1, 1)), np.ones((1, 1, 2, 2))
    try:
        found = apply("max_pool2d_backward", g, x, np.full(g.shape, index), kernel_size=(2,)).tolist()
    except IndexError as error:
        assert str(index) in str(error)
    else:
        assert found == [[[[0, 0], [0, 0]]]]


SIGNAL, IMAGES = normal(1, 2, 6), normal(1, 2, 4, 4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.conv1d(SIGNAL, normal(3, 2, 3), stride=2, padding="same"), "stride of 1"),
        (lambda: nn.conv1d(SIGNAL, normal(3, 2, 3), padding="full"), "valid"),
        (lambda: nn.conv1d(SIGNAL, normal(3, 2, 3), stride=(1, 1)), "one integer"),
        (lambda: nn.conv1d(SIGNAL, normal(3, 2, 3, 3)), "3 axes"),
        (lambda: nn.conv1d(IMAGES, normal(3, 2, 3)), "2 or 3 axes"),
        (lambda: nn.conv1d(SIGNAL, normal(3, 1, 3), groups=2), "2 groups"),
        (lambda: nn.conv3d(tw.asarray(IMAGES, layout="NHWC"), normal(1, 1, 1, 1, 1)), "NHWC"),
        (lambda: nn.conv_transpose2d(IMAGES, normal(2, 3, 2, 2), output_padding=1), "output_padding"),
        (lambda: nn.conv_transpose2d(IMAGES, normal(2, 3, 2, 2), padding=3), "would become -1"),
        (lambda: nn.conv_transpose2d(IMAGES, normal(2, 3, 2, 2), padding="same"), "integer"),
        (lambda: nn.conv_transpose2d(IMAGES, normal(3, 2, 2, 2)), "2 channels"),
        (lambda: nn.adaptive_avg_pool2d(IMAGES, -1), "negative"),
        (lambda: nn.adaptive_avg_pool2d(IMAGES, (1, 2, 3)), "2 spatial axes"),
        (lambda: nn.adaptive_avg_pool2d(IMAGES.astype(int), 1), "floating"),
        (lambda: nn.interpolate(IMAGES), "either size or scale_factor"),
        (lambda: nn.interpolate(IMAGES, 2, 2.0), "either size or scale_factor"),
        (lambda: nn.interpolate(IMAGES, 2, mode="lanczos"), "bicubic"),
        (lambda: nn.interpolate(IMAGES, 2, mode="linear"), "does not suit"),
        (lambda: nn.interpolate(IMAGES, 2, align_corners=False), "align_corners"),
        (lambda: nn.interpolate(IMAGES, 2, antialias=True), "antialias"),
        (lambda: nn.interpolate(SIGNAL, 2, mode="linear", antialias=True), "two spatial axes"),
        (lambda: nn.interpolate(IMAGES, 2, recompute_scale_factor=True), "needs a scale_factor"),
        (lambda: nn.interpolate(IMAGES, scale_factor=0.1), "none may be 0"),
        (lambda: nn.interpolate(IMAGES, scale_factor=float("nan")), "positive"),
        (lambda: nn.interpolate(IMAGES, 2.5), "integer"),
        (lambda: nn.interpolate(SIGNAL[0], 2), "3 to 5 axes"),
        (lambda: attend(IMAGES, IMAGES, IMAGES[:, :, :3]), "length"),
        (lambda: attend(IMAGES, IMAGES, IMAGES, dropout_p=2), "between 0 and 1"),
    ],
)
def test_a_mistake_is_named_at_once(mistake, message):
    with pytest.raises(tw.TensorwireError, match=message):
        mistake()
