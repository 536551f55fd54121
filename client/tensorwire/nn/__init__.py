"""The functions of neural networks. Parameters are ordinary tensors."""

from tensorwire.nn.activations import gelu, log_softmax, relu, sigmoid, silu, softmax
from tensorwire.nn.attention import scaled_dot_product_attention
from tensorwire.nn.images import avg_pool2d, conv2d, max_pool2d
from tensorwire.nn.layers import cross_entropy, dropout, embedding, layer_norm, linear

__all__ = [
    "avg_pool2d", "conv2d", "cross_entropy", "dropout", "embedding", "gelu", "layer_norm", "linear", "log_softmax",
    "max_pool2d", "relu", "scaled_dot_product_attention", "sigmoid", "silu", "softmax",
]  # fmt: skip
