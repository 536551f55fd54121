"""The rebindable Tensor, with its views, its writes and its tape."""

from tensorwire.tensor.base import Tensor

__all__ = ["Tensor"]
