"""The public functions of tw.nn against plain NumPy: their conventions, hard inputs and refusals."""

import numpy as np
import pytest
from scipy import special

import tensorwire as tw
from gradients.finite_differences import leaves
from ops import plain_nn
from tensorwire import nn

pytestmark = pytest.mark.usefixtures("connected")
attend = nn.scaled_dot_product_attention


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def assert_close(tensor, expected, tolerance=1e-11):
    np.testing.assert_allclose(tensor.numpy(), expected, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_logits_do_not_overflow(dtype):
    x, labels = np.array([[1e4, 9999, -1e4], [-1e30, -1e30, -np.inf], [1e30, 0, 0]], dtype), np.array([2, 0, 1])
    assert_close(nn.softmax(x), special.softmax(x, -1), 1e-6)
    assert_close(nn.log_softmax(x.T, axis=0), special.log_softmax(x, -1).T, 1e-6)
    (logits,) = leaves([x])
    losses = nn.cross_entropy(logits, labels, reduction="none")
    assert_close(losses, plain_nn.cross_entropy(x, labels, reduction="none"), 1e-6)
    assert_close(tw.grad(losses, logits)[0], special.softmax(x, -1) - np.eye(3, dtype=dtype)[labels], 1e-6)


@pytest.mark.parametrize("fn", [nn.relu, nn.silu, nn.gelu, lambda x: nn.gelu(x, approximate="tanh")])
def test_an_activation_is_a_ramp_far_from_zero(fn):
    (x,) = leaves([np.array([-1e30, -1e3, 1e3, 1e30], "float32")])
    assert fn(x).tolist() == [0, 0, *x[2:].tolist()]
    assert tw.grad(fn(x), x)[0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(("ignored", "dtype"), [(-100, "int64"), (0, "int32"), (255, "uint8")])
def test_an_ignored_row_has_no_loss_or_gradient_whatever_it_holds(reduction, ignored, dtype):
    x, labels = normal(2, 3, 4), np.array([[1, ignored, 3], [ignored, 2, 2]], dtype)
    x[0, 1], x[1, 0] = -np.inf, np.nan
    (logits,), kept = leaves([x]), labels != ignored
    loss = nn.cross_entropy(logits, labels, ignore_index=ignored, reduction=reduction)
    assert_close(loss, plain_nn.cross_entropy(x, labels, ignored, reduction))
    expected = np.zeros_like(x)
    expected[kept] = (special.softmax(x[kept], -1) - np.eye(4)[labels[kept]]) / (4 if reduction == "mean" else 1)
    assert_close(tw.grad(loss, logits)[0], expected)


def test_unsigned_labels_work_with_the_default_ignore_index():
    (logits,) = leaves([np.zeros((1, 2))])
    assert tw.grad(nn.cross_entropy(logits, np.array([1], "uint8")), logits)[0].tolist() == [[0.5, -0.5]]


def test_the_mean_of_no_rows_is_nan_and_has_a_zero_gradient():
    (logits,) = leaves([normal(2, 3)])
    loss = nn.cross_entropy(logits, [-100, -100])
    assert np.isnan(loss.item()) and not tw.grad(loss, logits)[0].numpy().any()


def test_the_classes_may_be_on_any_axis():
    x, labels = normal(2, 3, 3, 3), np.arange(18).reshape(2, 3, 3) % 3
    assert_close(nn.cross_entropy(x, labels, axis=1), plain_nn.cross_entropy(np.moveaxis(x, 1, -1), labels))


@pytest.mark.parametrize("position", [-1, 3])
def test_a_label_or_id_out_of_range_raises_at_the_next_wait(position):
    for out in (lambda: nn.cross_entropy(normal(2, 3), [0, position])), lambda: nn.embedding([position], normal(3, 2)):
        with pytest.raises(IndexError, match=str(position)):
            out().numpy()


def test_linear_and_layer_norm():
    x, weight, bias = normal(2, 5, 4) + 1e6, normal(3, 4), normal(3)
    assert_close(nn.linear(x, weight, bias), x @ weight.T + bias)
    assert_close(nn.linear(x[0, 0], weight), weight @ x[0, 0])
    assert_close(nn.layer_norm(x), plain_nn.layer_norm(x), 1e-8)
    scale, shift = normal(5, 4), normal(5, 4, seed=1)
    assert_close(nn.layer_norm(x, scale, shift, eps=0.1), plain_nn.layer_norm(x, scale, shift, 0.1), 1e-8)


def plain_attention(query, key, value, allowed=lambda i, j: True, bonus=None, scale=None):
    """One query at a time, over only the keys that it may see."""
    out = np.zeros(query.shape[:-1] + value.shape[-1:])
    for *head, i in np.ndindex(query.shape[:-1]):
        if seen := [j for j in range(key.shape[-2]) if allowed(i, j)]:
            scores = key[*head, seen] @ query[*head, i] * (query.shape[-1] ** -0.5 if scale is None else scale)
            out[*head, i] = special.softmax(scores + (0 if bonus is None else bonus[i, seen])) @ value[*head, seen]
    return out


QUERY, KEY, VALUE = normal(2, 4, 3, 8), normal(2, 4, 5, 8), normal(2, 4, 5, 6)
MASK = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [0, 1, 0, 0, 1]], bool)


@pytest.mark.parametrize(
    ("options", "meaning"),
    [
        ({}, {}),
        ({"scale": 0}, {"scale": 0}),
        ({"scale": 1e4}, {"scale": 1e4}),
        ({"is_causal": True}, {"allowed": lambda i, j: j <= i}),
        ({"attn_mask": MASK}, {"allowed": lambda i, j: MASK[i, j]}),
        ({"attn_mask": MASK[0]}, {"allowed": lambda i, j: MASK[0, j]}),
        ({"attn_mask": np.where(MASK, 0, -np.inf)}, {"allowed": lambda i, j: MASK[i, j]}),
        ({"attn_mask": MASK, "is_causal": True}, {"allowed": lambda i, j: MASK[i, j] and j <= i}),
        ({"attn_mask": normal(3, 5), "scale": 2}, {"bonus": normal(3, 5), "scale": 2}),
    ],
)
def test_attention_follows_pytorchs_conventions(options, meaning):
    inputs = leaves([QUERY, KEY, VALUE])
    out = attend(*inputs, **options)
    assert_close(out, plain_attention(QUERY, KEY, VALUE, **meaning), 1e-9)
    assert all(np.isfinite(grad).all() for grad in tw.to_numpy(tw.grad(out, inputs)))


def test_neighbouring_query_heads_share_a_key_head():
    shared = [0, 0, 1, 1]
    expected = plain_attention(QUERY, KEY[:, shared], VALUE[:, shared])
    assert_close(attend(QUERY, KEY[:, :2], VALUE[:, :2], enable_gqa=True), expected)


def test_attention_drops_weights_not_results():
    weights = attend(QUERY, KEY, np.eye(5)).numpy()
    tw.random.seed(0)
    dropped = attend(QUERY, KEY, np.eye(5), dropout_p=0.5).numpy()
    assert 0.3 < (dropped == 0).mean() < 0.7
    np.testing.assert_allclose(dropped, np.where(dropped == 0, 0, 2 * weights))
    tw.random.seed(0)
    assert_close(attend(QUERY, KEY, VALUE, dropout_p=0.5), dropped @ VALUE)


@pytest.mark.parametrize("p", [0.1, 0.75])
def test_dropout_keeps_the_mean_and_its_gradient_has_the_same_mask(p):
    tw.random.seed(0)
    (x,) = leaves([np.full((200, 200), 3.0)])
    out, again = nn.dropout(x, p), nn.dropout(x, p)
    kept = out.numpy() != 0
    assert kept.mean() == pytest.approx(1 - p, abs=0.01)
    assert (kept & (again.numpy() != 0)).mean() == pytest.approx((1 - p) ** 2, abs=0.01)
    assert_close(out, kept * 3 / (1 - p))
    assert_close(tw.grad(out, x)[0], kept / (1 - p))


def test_dropout_at_its_limits_and_outside_training():
    state, x = tw.random.get_state(), np.array([1.0, np.inf])
    assert nn.dropout(x, 0).tolist() == nn.dropout(x, 0.9, training=False).tolist() == x.tolist()
    assert tw.random.get_state() == state
    assert nn.dropout(x, 1).tolist() == [0, 0]


def test_dropout_under_jit_draws_afresh_and_differentiates_its_own_mask():
    tw.random.seed(0)
    (x,), drop = leaves([np.ones(64)]), tw.jit(nn.dropout)
    first, second = drop(x), drop(x)
    assert first.tolist() != second.tolist()
    assert [tw.grad(out, x)[0].tolist() for out in (first, second)] == [first.tolist(), second.tolist()]


def convolve_by_pixel(x, weight, bias, stride, padding, dilation, groups):
    x = np.pad(x, [(0, 0), (0, 0), (padding[0],) * 2, (padding[1],) * 2])
    outputs, depth, *taps = weight.shape
    spans = [(n - 1) * gap + 1 for n, gap in zip(taps, dilation)]
    out = np.empty((len(x), outputs, *((n - span) // step + 1 for n, span, step in zip(x.shape[2:], spans, stride))))
    for n, o, *at in np.ndindex(out.shape):
        first = o // (outputs // groups) * depth
        window = (slice(i * step, i * step + span, gap) for i, step, span, gap in zip(at, stride, spans, dilation))
        out[n, o, *at] = np.sum(x[n, first : first + depth, *window] * weight[o]) + bias[o]
    return out


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("groups", [1, 2, 4])
def test_image_ops_take_the_layout_from_the_tensor_or_the_argument(layout, groups):
    x, weight, bias = normal(2, 4, 9, 8), normal(8, 4 // groups, 3, 2), normal(8)
    geometry = {"stride": (2, 1), "padding": (1, 2), "dilation": (1, 3), "groups": groups}
    window = {"kernel_size": (3, 2), "stride": (2, 1), "padding": (1, 1)}
    for fn, options, expected in [
        (nn.conv2d, {"weight": weight, "bias": bias, **geometry}, convolve_by_pixel(x, weight, bias, **geometry)),
        (nn.max_pool2d, window, plain_nn.max_pool2d(x, **window)),
        (nn.avg_pool2d, window, plain_nn.avg_pool2d(x, **window)),
        (nn.max_pool2d, {"kernel_size": 2}, x[:, :, :8].reshape(2, 4, 4, 2, 4, 2).max((3, 5))),
    ]:
        tagged = tw.asarray(x).to_layout(layout)
        for out in fn(tagged, **options), fn(tagged.numpy(), **options, layout=layout):
            assert out.layout == layout
            assert_close(out.to_layout("NCHW"), expected)


def test_a_convolution_too_large_to_lay_out_at_once():
    x, weight = normal(5, 2, 128, 128), normal(1, 2, 9, 9)
    expected = plain_nn.conv2d(x, weight, stride=(1, 1), padding=(4, 4))
    assert_close(nn.conv2d(x, weight, padding=4), expected)


def test_a_network_in_a_program_has_gradients_for_any_batch_size():
    weights = leaves([normal(4, 2, 3, 3), normal(4), normal(4), normal(3, 4), normal(5, 4)])

    def gradients(images, labels):
        kernel, bias, scale, head, table = weights
        features = nn.avg_pool2d(nn.max_pool2d(nn.gelu(nn.conv2d(images, kernel, padding=1, bias=bias)), 2), 2)
        tokens = nn.layer_norm(tw.reshape(features, (-1, 4, 4)), scale) + nn.embedding(labels, table)[:, None]
        logits = nn.linear(tw.mean(attend(tokens, tokens, tokens, is_causal=True), 1), head)
        return tw.grad(nn.cross_entropy(logits, labels), weights)

    program = tw.static.Program()
    with tw.static.program_guard(program):
        fetches = gradients(tw.static.data("x", (None, 2, 8, 8), "float64"), tw.static.data("y", (None,), "int64"))
    for batch in 1, 3:
        x, y = normal(batch, 2, 8, 8), np.arange(batch)
        found = tw.static.Executor().run(program, feed={"x": x, "y": y}, fetch_list=list(fetches))
        for eager, fetched in zip(gradients(tw.asarray(x), tw.asarray(y)), found):
            assert_close(eager, fetched)


IMAGES, FILTERS = normal(1, 2, 4, 4), normal(3, 2, 3, 3)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: nn.conv2d(IMAGES, FILTERS, normal(3)), "bias="),
        (lambda: nn.conv2d(IMAGES, FILTERS, None, 2), "bias="),
        (lambda: nn.conv2d(IMAGES, FILTERS, bias=normal(2)), r"bias must have the shape \(3,\)"),
        (lambda: nn.conv2d(IMAGES, FILTERS, layout="NHWC"), "4 channels"),
        (lambda: nn.conv2d(IMAGES, FILTERS, layout="CHWN"), "CHWN"),
        (lambda: nn.conv2d(IMAGES, FILTERS, stride=0), "stride"),
        (lambda: nn.conv2d(IMAGES, FILTERS, padding="full"), "padding"),
        (lambda: nn.conv2d(IMAGES, FILTERS, dilation=2), "spans 5"),
        (lambda: nn.conv2d(IMAGES[0], FILTERS), "batch of images"),
        (lambda: nn.max_pool2d(IMAGES.astype("uint8"), 2), "uint8"),
        (lambda: nn.avg_pool2d(IMAGES, 2, padding=2), "padding"),
        (lambda: nn.linear(normal(2, 3), normal(3, 4)), r"\(outputs, 3\)"),
        (lambda: nn.layer_norm(normal(2, 3), normal(2)), r"\(2,\)"),
        (lambda: nn.embedding([0.0], normal(2, 3)), "ids"),
        (lambda: nn.cross_entropy(normal(2, 3, 4), np.zeros((2, 4), int)), "classes on the last axis"),
        (lambda: nn.cross_entropy(normal(2, 3), normal(2, 3)), "labels"),
        (lambda: nn.cross_entropy(normal(2, 3), [0, 1], reduction="average"), "mean"),
        (lambda: nn.dropout(normal(2), 10), "between 0 and 1"),
        (lambda: nn.gelu(normal(2), "fast"), "tanh"),
        (lambda: nn.softmax(normal(2), 1), "axis"),
        (lambda: attend(QUERY, KEY, VALUE, MASK.astype(int)), "mask"),
        (lambda: attend(QUERY, KEY, VALUE[0, 0, :, 0]), "value"),
        (lambda: attend(QUERY, KEY[:, :3], VALUE[:, :3], enable_gqa=True), "4 query heads"),
        (lambda: attend(QUERY[0, 0], KEY[0, 0], VALUE[0, 0], enable_gqa=True), "query"),
    ],
)
def test_a_mistake_is_named_at_once(mistake, message):
    with pytest.raises(tw.TensorwireError, match=message):
        mistake()


IMAGES = np.ones((2, 2, 4, 4))


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("adaptive_avg_pool2d", (IMAGES, (1, 2, 3)), {}),
        ("adaptive_avg_pool2d", (IMAGES.astype(int), 2), {}),
        ("group_norm", (IMAGES, 1), {"eps": -1}),
        ("group_norm", (IMAGES.astype(int), 1), {}),
        ("group_norm", (np.ones(3), 1), {}),
        ("rms_norm", (IMAGES, 4), {"eps": -1}),
        ("rms_norm", (IMAGES.astype(int), 4), {}),
        ("layer_norm", (IMAGES,), {"eps": -1}),
        ("batch_norm", (IMAGES.astype(int), None, None), {"training": True}),
        ("conv1d", (IMAGES[0], IMAGES[0]), {"groups": 3}),
        ("conv1d", (IMAGES[0], IMAGES[0]), {"padding": "same", "dilation": 0}),
        ("conv2d", (IMAGES, IMAGES), {"groups": 3}),
        ("conv2d", (IMAGES, IMAGES), {"padding": "full"}),
        ("conv2d", (IMAGES, IMAGES), {"padding": "same", "stride": 2}),
        ("conv2d", (IMAGES[0], IMAGES), {"padding": "same"}),
        ("conv3d", (IMAGES[None], IMAGES[None]), {"stride": 0}),
        ("conv_transpose2d", (IMAGES, IMAGES), {"output_padding": 1}),
        ("scaled_dot_product_attention", (IMAGES, IMAGES[..., :3], IMAGES), {}),
        ("scaled_dot_product_attention", (np.ones(3), IMAGES, IMAGES), {}),
        ("scaled_dot_product_attention", (IMAGES, IMAGES, IMAGES), {"dropout_p": 2}),
    ],
)
def test_an_error_names_the_function_that_was_called(name, arguments, options):
    with pytest.raises(tw.TensorwireError, match=f"^{name}: "):
        getattr(nn, name)(*arguments, **options)


def test_batch_norm_needs_a_momentum_only_to_move_running_statistics():
    mean, variance = tw.zeros(2), tw.ones(2)
    with pytest.raises(tw.InvalidTypeError, match="batch_norm: momentum must be a number, not None"):
        nn.batch_norm(IMAGES, mean, variance, training=True, momentum=None)
    assert (mean.tolist(), variance.tolist()) == ([0, 0], [1, 1])
    assert_close(nn.batch_norm(IMAGES, mean, variance, momentum=None, eps=0), IMAGES)
    assert_close(nn.batch_norm(IMAGES, None, None, training=True, momentum=None), 0 * IMAGES)


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize(("taps", "dilation"), [((3, 3), (1, 1)), ((2, 3), (1, 2)), ((4, 2), (1, 3))])
def test_conv2d_takes_padding_by_name_in_both_layouts(padding, taps, dilation):
    x, weight, bias = normal(2, 3, 6, 7), normal(4, 3, *taps), normal(4)
    expected = nn.conv3d(x[:, :, None], weight[:, :, None], bias, 1, padding, (1, *dilation)).numpy()[:, :, 0]
    options = {"padding": padding, "dilation": dilation, "bias": bias}
    assert_close(nn.conv2d(x, weight, **options), expected)
    x, expected = x.transpose(0, 2, 3, 1), expected.transpose(0, 2, 3, 1)
    assert_close(nn.conv2d(x, weight, layout="NHWC", **options), expected)
    assert_close(nn.conv2d(tw.asarray(x, layout="NHWC"), weight, **options), expected)
