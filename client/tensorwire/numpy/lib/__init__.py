"""The part of numpy.lib that programs use."""

from tensorwire.missing import missing_from
from tensorwire.numpy.lib import stride_tricks

__all__ = ["stride_tricks"]
__getattr__ = missing_from(__name__)
