"""Training steps with AdamW, each written once for every library. They are workloads, whose call gives the loss."""

import importlib
import itertools
import math
import sys
from typing import Any

import numpy as np

from libraries.base import Arrays, Loss
from measuring import HERE
from workloads import Call, gaussian


class Network:
    """The parameters and running statistics of a model, drawn alike in every process, and the layers that use them."""

    def __init__(self, lib: Any) -> None:
        self.lib = lib
        self.params: Arrays = {}
        self.stats: Arrays = {}

    def add_weight(self, name: str, kind: str, *shape: int) -> None:
        values = gaussian(*shape, seed=100 + len(self.params)) / math.sqrt(math.prod(shape[1:]))
        self.params[name] = self.lib.array(values, kind)

    def add_dense(self, name: str, inputs: int, outputs: int) -> None:
        self.add_weight(f"{name}.weight", "dense", outputs, inputs)
        self.params[f"{name}.bias"] = self._full(outputs, 0)

    def add_norm(self, name: str, width: int, running: bool = False) -> None:
        self.params |= {f"{name}.scale": self._full(width, 1), f"{name}.shift": self._full(width, 0)}
        if running:
            self.stats |= {f"{name}.mean": self._full(width, 0), f"{name}.var": self._full(width, 1)}

    def _full(self, width: int, value: float) -> Any:
        return self.lib.array(np.full(width, value, np.float32))

    def dense(self, x: Any, params: Arrays, name: str) -> Any:
        return self.lib.nn.linear(x, params[f"{name}.weight"], params[f"{name}.bias"])

    def layer_norm(self, x: Any, params: Arrays, name: str) -> Any:
        return self.lib.layer_norm(x, params[f"{name}.scale"], params[f"{name}.shift"])

    def training(self, loss_of: Loss, inputs: Any, examples: int, classes: int) -> Call:
        labels = self.lib.array(np.random.default_rng(1).integers(0, classes, examples))
        step = self.lib.trainer(loss_of, self.params, self.stats, inputs, labels)
        return lambda: [step()]


def mlp(lib: Any) -> Call:
    net, batch = Network(lib), 128
    for n, sizes in enumerate(itertools.pairwise([784, 512, 512, 10])):
        net.add_dense(f"{n}", *sizes)

    def loss_of(params: Arrays, stats: Arrays, x: Any, labels: Any) -> Any:
        for n in range(2):
            x = lib.nn.relu(net.dense(x, params, f"{n}"))
        return lib.nn.cross_entropy(net.dense(x, params, "2"), labels)

    return net.training(loss_of, lib.array(gaussian(batch, 784)), batch, 10)


def cnn(lib: Any) -> Call:
    net, batch, channels = Network(lib), 64, [3, 32, 64, 128]
    for n, (inputs, outputs) in enumerate(itertools.pairwise(channels)):
        net.add_weight(f"{n}.filters", "filters", outputs, inputs, 3, 3)
        net.add_norm(f"{n}", outputs, running=True)
    net.add_dense("head", channels[-1], 10)

    def loss_of(params: Arrays, stats: Arrays, x: Any, labels: Any) -> Any:
        for n in range(len(channels) - 1):
            x = lib.batch_norm(lib.nn.conv2d(x, params[f"{n}.filters"], padding=1), params, stats, f"{n}")
            x = lib.nn.max_pool2d(lib.nn.relu(x), 2)
        return lib.nn.cross_entropy(net.dense(lib.spatial_mean(x), params, "head"), labels)

    return net.training(loss_of, lib.array(gaussian(batch, 3, 32, 32), "images"), batch, 10)


def transformer(lib: Any) -> Call:
    net, batch, length, width, heads, layers, words = Network(lib), 8, 128, 256, 4, 2, 1024
    net.add_weight("words", "", words, width)
    net.add_weight("positions", "", length, width)
    for n in range(layers):
        for name in "query", "key", "value", "mix":
            net.add_dense(f"{n}.{name}", width, width)
        net.add_dense(f"{n}.up", width, 4 * width)
        net.add_dense(f"{n}.down", 4 * width, width)
        net.add_norm(f"{n}.first", width)
        net.add_norm(f"{n}.second", width)
    net.add_norm("last", width)
    net.add_dense("head", width, words)

    def attend(x: Any, params: Arrays, n: int) -> Any:
        parts = (net.dense(x, params, f"{n}.{name}") for name in ("query", "key", "value"))
        q, k, v = (lib.heads(part.reshape(batch, length, heads, -1)) for part in parts)
        mixed = lib.heads(lib.nn.scaled_dot_product_attention(q, k, v, is_causal=True))
        return net.dense(mixed.reshape(batch, length, width), params, f"{n}.mix")

    def loss_of(params: Arrays, stats: Arrays, ids: Any, labels: Any) -> Any:
        x = lib.nn.embedding(ids, params["words"]) + params["positions"]
        for n in range(layers):
            x = x + attend(net.layer_norm(x, params, f"{n}.first"), params, n)
            hidden = net.dense(net.layer_norm(x, params, f"{n}.second"), params, f"{n}.up")
            x = x + net.dense(lib.nn.gelu(hidden), params, f"{n}.down")
        logits = net.dense(net.layer_norm(x, params, "last"), params, "head")
        return lib.nn.cross_entropy(logits.reshape(-1, words), labels)

    ids = np.random.default_rng(0).integers(0, words, (batch, length))
    return net.training(loss_of, lib.array(ids), batch * length, words)


def resnet(lib: Any) -> Call:
    """The network, weights and batch of examples/resnet.py. No other job needs what that imports or downloads."""
    sys.path.append(str(HERE.parent / "examples"))
    example, files = importlib.import_module("resnet"), importlib.import_module("safetensors.numpy")
    stored = files.load_file(example.model_file(example.MODEL, "model.safetensors"))
    weights = {name: lib.array(values) for name, values in (stored | example.new_head(stored)).items()}
    params = example.trainable(weights)
    stats = {name: value for name, value in weights.items() if name not in params}

    def loss_of(params: Arrays, stats: Arrays, images: Any, labels: Any) -> Any:
        return lib.nn.cross_entropy(example.resnet(lib.nn, params | stats, images, training=True), labels)

    batch = example.random_crops(example.read_config(example.MODEL)["pretrained_cfg"])
    step = lib.trainer(loss_of, params, stats, *map(lib.array, batch))
    return lambda: [step()]
