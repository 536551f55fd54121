"""The reference kernels of the whole ops, and of their gradients, run on real CuPy and never wait for the device."""

import pytest
from null_child import needs_null_cuda, null_server

import tensorwire as tw
from tensorwire import nn

pytestmark = needs_null_cuda
attend = nn.scaled_dot_product_attention
LAYERS = {
    "conv2d": lambda x: nn.conv2d(x.to_layout("NHWC"), x[:, :2, :3, :3], padding=1, groups=2, bias=x[:, 0, 0, 0]),
    "conv3d": lambda x: nn.conv3d(x, x[None, :, :2, :3, :3], padding="same"),
    "conv_transpose2d": lambda x: nn.conv_transpose2d(x, x[0, :, None], stride=2),
    "max_pool2d": lambda x: nn.max_pool2d(x, 3, 2, 1),
    "avg_pool2d": lambda x: nn.avg_pool2d(x.to_layout("NHWC"), 3, 2, 1),
    "adaptive_avg_pool2d": lambda x: nn.adaptive_avg_pool2d(x, (3, 1)),
    "nearest": lambda x: nn.interpolate(x, scale_factor=1.5),
    "bicubic": lambda x: nn.interpolate(x, (3, 11), mode="bicubic", antialias=True),
    "masked attention": lambda x: attend(x, x[:, :2], x[:, 2:], x[0, 0] > 0, is_causal=True, enable_gqa=True),
    "attention with dropout": lambda x: attend(x, x[0], x, x[0, 0, 0], dropout_p=0.1),
}


@pytest.fixture(scope="module")
def events():
    with null_server("--kernels", "plain") as (server, log), tw.connect(server.url):
        yield log


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradient_add_no_wait(events, name, dtype):
    x = tw.ones((2, 4, 8, 8), dtype=dtype)
    x.stop_gradient = False

    def counts(fn):
        tw.current_session().synchronize()
        events.read()
        (grad,) = tw.grad(fn(x), x)
        tw.current_session().synchronize()
        assert grad.place == "gpu:0"
        seen = events.read()
        return len(seen["wait"]), len(seen["launch"])

    (least_waits, least_launches), (waits, launches) = counts(tw.negative), counts(LAYERS[name])
    assert launches > least_launches
    assert waits <= least_waits
