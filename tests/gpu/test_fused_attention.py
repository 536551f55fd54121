"""The calls of ATen's CUDA attention kernels, through its real schemas, answered on the CPU by stand-ins.

Each stand-in insists on what the CUDA source checks or assumes, and shapes its results as the meta kernels do.
"""

import math
import types

import pytest
import torch

from ops.torch_nn import attend
from tensorwire_server.backends.aten import attention  # noqa: F401
from tensorwire_server.backends.aten.table import KERNELS, Case, Context
from tensorwire_shared import dtypes
from tensorwire_shared.calls import Call
from tensorwire_shared.specs import spec_of


def check_rows(*tensors):
    for x in tensors:
        assert x.ndim == 4 and x.stride(3) == 1 and not x.data_ptr() % 16
        assert not any(step % 8 for step, n in zip(x.stride()[:3], x.shape) if n > 1)


def forward(query, key, value, bias, is_causal, scale):
    check_rows(query, key, value, *([] if bias is None else [bias]))
    assert query.shape[0] == key.shape[0] and key.shape == value.shape and not query.shape[3] % 8
    if bias is not None:  # the kernels work in powers of two
        bias = bias.masked_fill((bias.float() * math.log2(math.e)).isneginf(), -math.inf)
    out, logsumexp = attend(
        torch, *(x.float() for x in (query, key, value)), bias, scale=scale, is_causal=is_causal, enable_gqa=True
    )
    return out.to(query.dtype), logsumexp.contiguous()


def backward(g, query, key, value, bias, out, logsumexp, is_causal, scale):
    check_rows(g, out)
    again, expected = forward(query, key, value, bias, is_causal, scale)
    torch.testing.assert_close((out.bfloat16(), logsumexp), (again.bfloat16(), expected))
    sharing = query.shape[1] // key.shape[1]
    keys, values = (x.float().repeat_interleave(sharing, 1) for x in (key, value))
    weights = attend(torch, query.float(), keys, torch.eye(key.shape[2]), bias, scale=scale, is_causal=is_causal)[0]
    g_scores = weights * (g.float() @ values.mT - (g.float() * out).sum(3, keepdim=True)) * scale
    shared = (x.unflatten(1, (-1, sharing)).sum(2) for x in (g_scores.mT @ query.float(), weights.mT @ g.float()))
    return tuple(x.to(query.dtype) for x in (g_scores @ keys, *shared))


def flash(query, key, value, p=0.0, is_causal=False, debug=False, *, scale):
    return *forward(query, key, value, None, is_causal, scale), None, None, 0, 0, None, None, None


def flash_backward(g, query, key, value, out, logsumexp, starts, key_starts, rows, columns, p, is_causal, *seed, scale):
    assert logsumexp.is_contiguous() and starts is None and (rows, columns, p) == (query.shape[2], key.shape[2], 0)
    return backward(g, query, key, value, None, out, logsumexp, is_causal, scale)


def cudnn(query, key, value, bias, with_logsumexp, p=0.0, is_causal=False, debug=False, *, scale):
    out, logsumexp = forward(query, key, value, bias, is_causal, scale)
    return out, logsumexp[..., None] if with_logsumexp else None, None, None, 0, 0, None, None, None


def cudnn_backward(g, query, key, value, out, logsumexp, seed, offset, bias, *rest, scale):
    assert rest[:5] == (None, None, query.shape[2], key.shape[2], 0)
    return backward(g, query, key, value, bias, out, logsumexp.squeeze(3), rest[5], scale)


def efficient(query, key, value, bias, with_logsumexp, p=0.0, is_causal=False, *, scale):
    assert query.shape[1] == key.shape[1]
    assert bias is None or (bias.shape, bias.dtype) == ((*query.shape[:3], key.shape[2]), query.dtype)
    out, logsumexp = forward(query, key, value, bias, is_causal, scale)
    padded = torch.nn.functional.pad(logsumexp, (0, -query.shape[2] % 32), value=math.inf)
    return out, padded if with_logsumexp else padded[..., :0], None, None


def efficient_backward(g, query, key, value, bias, out, logsumexp, seed, offset, p, wanted, is_causal=False, *, scale):
    assert out.transpose(1, 2).is_contiguous()
    torch.testing.assert_close(logsumexp, efficient(query, key, value, bias, True, p, is_causal, scale=scale)[1])
    return *backward(g, query, key, value, bias, out, logsumexp[..., : query.shape[2]], is_causal, scale), None


@pytest.fixture(scope="module", autouse=True)
def stand_ins():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for fn in flash, flash_backward, cudnn, cudnn_backward, efficient, efficient_backward:
            kind, *direction = fn.__name__.split("_")
            library.impl("_".join(["_scaled_dot_product", kind, "attention", *direction]), fn, "CPU")
        yield


def run(name, inputs, attrs, choice, capability):
    card = types.SimpleNamespace(get_device_capability=lambda device: capability)
    module = types.SimpleNamespace(**vars(torch) | {"_fused_sdp_choice": lambda *a, **k: int(choice), "cuda": card})
    call = Call(name, attrs)
    specs = tuple(spec_of(tuple(x.shape), dtypes.as_dtype(str(x.dtype).removeprefix("torch."))) for x in inputs)
    case = name, call.attrs, specs, call.infer(specs), True
    assert KERNELS[name].accepts(Case(*case))
    return KERNELS[name].fn(Context(*case, module, inputs[0].dtype), *inputs, **call.attrs)


@pytest.mark.parametrize(
    ("backend", "capability"),
    [("FLASH_ATTENTION", (8, 0)), ("CUDNN_ATTENTION", (9, 0)), ("EFFICIENT_ATTENTION", (8, 6)), ("MATH", (7, 5))],
)
@pytest.mark.parametrize(
    ("shapes", "mask", "options"),
    [
        ([(2, 3, 5, 8)] * 3, None, {"is_causal": True}),
        ([(2, 4, 5, 6), (1, 2, 7, 6), (2, 2, 7, 3)], None, {"enable_gqa": True}),
        ([(2, 2, 4, 5, 16), (2, 7, 16), (2, 7, 9)], (2, 1, 1, 5, 7), {"enable_gqa": True, "is_causal": True}),
        ([(1, 8), (16, 8), (16, 8)], (16,), {}),
    ],
)
def test_values_and_gradients(shapes, mask, options, backend, capability):
    torch.manual_seed(0)
    inputs = [torch.randn(*shape[:-1], shape[-1] + 1).bfloat16()[..., 1:] for shape in shapes]
    masks, attrs = [] if mask is None else [torch.rand(mask) < 0.6], {"scale": 0.4, **options}
    card = getattr(torch.nn.attention.SDPBackend, backend), capability
    out, logsumexp = run("attention", inputs + masks, {**attrs, "return_logsumexp": True}, *card)
    g = torch.randn(out.shape).bfloat16()
    grads = run(
        "attention_backward",
        [g, out, logsumexp, *inputs, *masks],
        {**attrs, "gradients": (True, True, True, False)},
        *card,
    )
    wide = [x.float().requires_grad_() for x in inputs]
    expected = attend(torch, *wide, *masks, **attrs)[0]
    found = [run("attention", inputs + masks, attrs, *card), out, *grads]
    wanted = [expected, expected, *torch.autograd.grad(expected, wide, g.float())]
    torch.testing.assert_close(found, wanted, atol=0.06, rtol=0.03, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_lowest_float_in_a_mask_does_not_become_an_infinity(dtype):
    query, value = torch.zeros(3, 8, dtype=dtype), torch.arange(32).reshape(4, 8).to(dtype)
    lowest = torch.finfo(dtype).min
    mask = torch.tensor([[lowest] * 4, [-math.inf] * 4, [lowest, -math.inf, lowest, -math.inf]], dtype=dtype)
    out = run("attention", [query, value, value, mask], {"scale": 1.0}, 2, (9, 0))
    assert out[:, 0].tolist() == [12, 0, 8]


@pytest.mark.parametrize(("mask", "is_fused"), [(dtypes.bool_, True), (dtypes.float32, False)])
def test_a_gradient_under_a_float_mask_does_not_rest_on_the_logsumexp(mask, is_fused):
    """It is rounded away where the mask lowers a whole row by something like -1e9."""
    x, call = (
        spec_of((8, 8), dtypes.float32),
        Call("attention_backward", {"scale": 1.0, "gradients": (True,) * 3 + (False,)}),
    )
    specs = x, x, spec_of((8,), dtypes.float32), x, x, x, spec_of((8, 8), mask)
    assert KERNELS[call.name].accepts(Case(call.name, call.attrs, specs, call.infer(specs), True)) == is_fused
