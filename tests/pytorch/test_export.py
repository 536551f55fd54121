"""Modules as programs, against PyTorch at sizes other than the example's."""

import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim

import tensorwire as tw
from tensorwire.torch import export

pytestmark = pytest.mark.filterwarnings("ignore:.*LeafSpec")


class Of(nn.Module):
    def __init__(self, fn, *parts):
        super().__init__()
        self.fn, self.parts = fn, nn.ModuleList(parts)

    def forward(self, x):
        return self.fn(x, *self.parts)


def check(program, module, **inputs):
    with torch.no_grad():
        expected = [x for x in torch.utils._pytree.tree_leaves(module(**inputs)) if x is not None]
    found = tw.static.Executor().run(program, inputs, list(program.outputs))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, np.asarray(theirs), rtol=1e-4, atol=2e-5, strict=True)


def written(x):
    y = x.new_zeros(x.shape[0], x.shape[1] + 2, 8)
    y[:, 1:-1] = x
    y[:, 0] += 1
    return y


SEQUENCES = {
    "an encoder layer": lambda: Of(lambda x, f: f(x), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)),
    "sizes as numbers": lambda: Of(
        lambda x: x / x.shape[1] + x.shape[0] - x * (1 / torch.sym_float(x.shape[1]) ** 0.5)
    ),
    "factories": lambda: Of(lambda x: x[..., 0] @ torch.ones(x.shape[1], x.shape[1]).tril() + torch.arange(x.shape[1])),
    "filling with a size": lambda: Of(lambda x: torch.full_like(x, x.shape[1]) + torch.eye(x.shape[1], 8)),
    "views": lambda: Of(lambda x: torch.cat([x.flatten(1), x[:, -1], *x.transpose(1, 2).sum(2).chunk(2, 1)], 1)),
    "writes": lambda: Of(written),
    "padding": lambda: Of(lambda x: F.pad(x, (0, 0, 1, x.shape[1])).roll(x.shape[1], 1).repeat(1, 2, 1)),
    "gathering": lambda: Of(lambda x: (x.gather(1, x.argmax(1, keepdim=True)), x.sort(1)[0], x.topk(2, -1)[1])),
    "statistics": lambda: Of(lambda x: (x.var(1, correction=0), x.cumsum(1), F.normalize(x.mean(1)), x.logsumexp(1))),
    "convolution": lambda: Of(lambda x, f, g: g(f(x.mT)), nn.Conv1d(8, 4, 3, padding=1), nn.GroupNorm(2, 4)),
    "causal attention": lambda: Of(lambda x: F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=True)),
    "a branch": lambda: Of(lambda x: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y * 2, (x,))),
    "einsum": lambda: Of(lambda x: torch.einsum("bld,bmd->blm", x, x).softmax(-1) / math.sqrt(8)),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_a_module_runs_at_any_size(session, name):
    torch.manual_seed(0)
    module = SEQUENCES[name]().eval()
    program = export(module, (torch.randn(3, 6, 8),), dynamic_shapes={"x": {0: "batch", 1: "length"}})
    for shape in (3, 6), (1, 9), (5, 2), (2, 130):
        check(program, module, x=torch.randn(*shape, 8))
    check(export(module, torch.randn(2, 4, 8)), module, x=torch.randn(2, 4, 8))


SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32, "vocab_size": 50}
TEXT = {
    "bert": lambda: transformers.BertModel(transformers.BertConfig(**SMALL)),
    "llama": lambda: transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SMALL, num_key_value_heads=1, use_cache=False, tie_word_embeddings=True)
    ),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=50, use_cache=False)
    ),
}


def sentences(batch, length):
    mask = (torch.arange(length) <= torch.randint(length, (batch, 1))).long()
    return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}


@pytest.mark.parametrize("name", TEXT)
def test_a_text_model_is_exported_saved_and_can_be_batched(session, name, tmp_path):
    module, sizes = TEXT[name]().eval(), {0: Dim("batch"), 1: Dim("length", max=512)}
    export(module, (), sentences(2, 7), dict.fromkeys(sentences(2, 7), sizes)).save(tmp_path / "model.twp")
    program = tw.static.Program.load(tmp_path / "model.twp")
    assert list(program.feeds) == ["input_ids", "attention_mask"]
    assert list(program.outputs) == (["last_hidden_state", "pooler_output"] if name == "bert" else ["logits"])
    for shape in (1, 1), (1, 12), (4, 33):
        check(program, module, **sentences(*shape))
    with pytest.raises(tw.ProgramError, match="needs length <= 512, but 'length' is 513"):
        tw.static.Executor().run(program, sentences(1, 513), list(program.outputs))
    tw.static.serve("exported", program, batch="batch")
    tw.static.unserve("exported")


def test_an_image_model_takes_any_height_and_width(session):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    module = transformers.ResNetForImageClassification(config).eval()
    program = export(module, torch.randn(2, 3, 64, 48), dynamic_shapes=[(Dim.AUTO, None, Dim.AUTO, Dim.AUTO)])
    assert "[pixel_values_0, 3, pixel_values_2, pixel_values_3]" in str(program)
    for shape in (1, 3, 33, 70), (3, 3, 40, 40):
        check(program, module, pixel_values=torch.randn(shape))
    tw.static.serve("exported", program, batch="pixel_values_0")
    tw.static.unserve("exported")


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, features, scale, *, extra):
        self.calls += 1
        return {"sum": features["a"] + features["b"][::2] * scale, "more": [extra + self.calls, None]}


def test_names_derived_sizes_and_buffers(session):
    n, same = Dim("n"), torch.ones(3)
    shapes = {"features": {"a": (n,), "b": (2 * n,)}, "scale": None, "extra": None}
    program = export(Nested(), ({"a": same, "b": torch.ones(6)}, 2), {"extra": same}, shapes)
    feed = {"features.a": [1, 1], "features.b": [3, 0, 4, 0], "extra": [0, 1, 2]}
    assert list(program.outputs) == ["sum", "more.0"]
    for calls in 1, 2:
        found = tw.static.Executor().run(program, feed, ["sum", "more.0"])
        assert [x.tolist() for x in found] == [[7, 9], [calls, calls + 1, calls + 2]]


def test_what_the_trace_took_for_granted_is_checked(session):
    module = Of(lambda x: x.reshape(-1, 2).sum(1) if x.shape[0] > 5 else x)
    program = export(module, torch.ones(8), dynamic_shapes=[["n"]])
    check(program, module, x=torch.randn(12))
    for size, message in (4, "needs n >= 6"), (9, "'n' is 9"):
        with pytest.raises(tw.ProgramError, match=message):
            tw.static.Executor().run(program, {"x": np.ones(size)}, "output")


def test_dropout_draws_afresh(session):
    program = export(Of(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)), torch.ones(1, 40, 4))
    first, second = (tw.static.Executor().run(program, {"x": np.ones((1, 40, 4))}, "output")[0] for _ in range(2))
    assert not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("fn", "message"),
    [(lambda x: x.cummax(0)[0], "cummax.*a size that varies"), (lambda x: x[x > 0], "depends on the data")],
)
def test_what_cannot_be_exported_is_named(fn, message):
    with pytest.raises((NotImplementedError, tw.ProgramError), match=f"(?s){message}.*test_export.py"):
        export(Of(fn), torch.ones(8), dynamic_shapes=[["n"]])


def test_weights_on_the_device_stay_there(session):
    module = nn.Sequential(nn.Linear(300, 300), nn.LayerNorm(300))
    x = torch.randn(2, 300)
    expected = module(x).detach()
    module.to("tensorwire")
    with tw.profile() as profile:
        program = export(module, x.to("tensorwire"), dynamic_shapes=[{0: "batch"}])
        tw.static.serve("exported", program)
    tw.static.unserve("exported")
    assert profile.bytes_down + profile.bytes_up < 10_000
    np.testing.assert_allclose(
        tw.static.Executor().run(program, {"input": x[:1]}, "output")[0], expected[:1], atol=1e-5
    )


@pytest.mark.parametrize(
    ("fn", "shape", "needs"),
    [
        (lambda x: x * 2 if x.shape[1] > 1 else x * 100, (3, 1, 4), "length != 1"),
        (lambda x: x.squeeze(0).sum(0), (1, 5, 4), "batch != 1"),
    ],
)
def test_a_size_of_one_that_takes_another_path_is_refused(fn, shape, needs):
    with pytest.warns(RuntimeWarning, match=needs):
        program = export(Of(fn), torch.zeros(2, 6, 4), dynamic_shapes=[{0: "batch", 1: "length"}])
    x = torch.rand(3, 2, 4)
    torch.testing.assert_close(torch.tensor(tw.static.Executor().run(program, {"x": x}, ["output"])[0]), fn(x))
    with pytest.raises(tw.ProgramError, match=needs):
        tw.static.Executor().run(program, {"x": torch.ones(shape)}, ["output"])


def test_torchs_own_transformer_layer_can_batch():
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    program = export(Of(layer).eval(), torch.rand(2, 5, 4), dynamic_shapes=[{0: "batch", 1: "length"}])
    tw.static.serve("layer", program, batch="batch")
    tw.static.unserve("layer")
    x = torch.rand(1, 3, 4)
    torch.testing.assert_close(torch.tensor(tw.static.Executor().run(program, {"x": x}, ["output"])[0]), layer(x))


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d, functools.partial(F.avg_pool2d, count_include_pad=False)])
@pytest.mark.parametrize("window", [(3, 2, 0), (3, 2, 1), (2, 8, 0)])
def test_pooling_with_ceil_mode_takes_any_width(session, pool, window):
    module = Of(lambda x: pool(x, *window, ceil_mode=True))
    program = export(module, torch.randn(1, 2, 12, 34), dynamic_shapes={"x": {3: "width"}})
    for width in 33, 34, 41, 50:  # PyTorch refuses other remainders for the stride of 8
        check(program, module, x=torch.randn(1, 2, 12, width))


@pytest.mark.parametrize("layer", [nn.MaxPool2d(2), nn.Conv2d(3, 4, 2, 2)])
def test_patches_of_an_image_of_any_size_can_be_flattened(session, layer):
    module = nn.Sequential(layer, nn.Flatten(2))
    program = export(module, torch.randn(1, 3, 24, 34), dynamic_shapes={"input": {2: "height", 3: "width"}})
    for size in (24, 34), (9, 16):
        check(program, module, input=torch.randn(1, 3, *size))
