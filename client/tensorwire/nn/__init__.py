"""The functions of neural networks. Parameters are ordinary tensors."""

from tensorwire.nn.activations import gelu, log_softmax, relu, sigmoid, silu, softmax
from tensorwire.nn.attention import scaled_dot_product_attention
from tensorwire.nn.convolution import conv1d, conv2d, conv3d, conv_transpose2d
from tensorwire.nn.images import adaptive_avg_pool2d, avg_pool2d, interpolate, max_pool2d
from tensorwire.nn.layers import cross_entropy, dropout, embedding, linear
from tensorwire.nn.norms import batch_norm, group_norm, layer_norm, rms_norm

__all__ = [
    "adaptive_avg_pool2d", "avg_pool2d", "batch_norm", "conv1d", "conv2d", "conv3d", "conv_transpose2d",
    "cross_entropy", "dropout", "embedding", "gelu", "group_norm", "interpolate", "layer_norm", "linear", "log_softmax",
    "max_pool2d", "relu", "rms_norm", "scaled_dot_product_attention", "sigmoid", "silu", "softmax",
]  # fmt: skip
