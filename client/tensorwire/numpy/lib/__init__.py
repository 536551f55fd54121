"""The part of numpy.lib that programs use."""

from tensorwire.numpy.lib import stride_tricks
from tensorwire.numpy.missing import missing_from

__all__ = ["stride_tricks"]
__getattr__ = missing_from(__name__)
