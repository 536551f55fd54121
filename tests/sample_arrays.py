"""Seeded arrays of every dtype, and the comparison of a tensor with what NumPy gives."""

import numpy as np

import tensorwire as tw

NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128"
DTYPES = [getattr(tw, name) for name in NAMES.split()]
NUMPY_DTYPES = [dtype for dtype in DTYPES if dtype != tw.bfloat16]


def sample(shape, dtype="float64", seed=0):
    """Small positive values, exact in every dtype. Bools are mixed."""
    real, imaginary = np.random.default_rng(seed).integers(1, 6, (2, *shape))
    kind = np.dtype(dtype).kind
    return np.asarray(real > 2 if kind == "b" else real + 1j * imaginary if kind == "c" else real).astype(dtype)


def assert_same(tensor, expected, exact=True):
    """The shape and dtype that the client inferred, and the downloaded array, all match."""
    expected, found = np.asarray(expected), tensor.numpy()
    assert (tensor.shape, tensor.dtype) == (found.shape, found.dtype) == (expected.shape, expected.dtype)
    if expected.dtype == tw.bfloat16:
        found, expected = found.astype("float32"), expected.astype("float32")
    if exact or tensor.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected)
    else:
        tolerance = 8 * float(tw.finfo(tensor.dtype).eps)
        np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)
