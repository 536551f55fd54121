"""A tensor's repr. It downloads only the elements that it shows."""

import numpy as np

from tensorwire.core import transfer
from tensorwire.core.session import Remote
from tensorwire.tensor.base import Tensor, is_scalar
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.scope import entering, no_grad
from tensorwire_shared import dtypes
from tensorwire_shared.errors import TensorwireError
from tensorwire_shared.places import Layout

_PREFIX = "Tensor("


def describe(x: Tensor) -> str:
    try:
        fields = [f"shape={x.shape}", f"dtype={x.dtype}", f"place={x.place}"]
    except TensorwireError as error:  # a stale view whose session has ended
        return f"{_PREFIX}<{error}>)"
    if x.layout is not Layout.NCHW:
        fields.append(f"layout={x.layout}")
    if x._edge is not None:
        fields.append("stop_gradient=False")
    try:
        if is_scalar(x) and isinstance(x._value, Remote) and x._edge is None:
            return repr(transfer.download([x._value], raises=False)[0][()])
        with entering(None), no_grad():
            elements = _elements(x, ", ", _PREFIX) if isinstance(x._value, Remote) else "<symbolic>"
    except TensorwireError as error:
        elements = f"<{error}>"
    gap = "\n" + " " * len(_PREFIX) if "\n" in elements else " "
    return f"{_PREFIX}{elements},{gap}{', '.join(fields)})"


def as_numpy_prints(x: Tensor) -> str:
    with entering(None), no_grad():
        return _elements(x, " ", "") if x.ndim else str(x.numpy()[()])


def _elements(x: Tensor, separator: str, prefix: str) -> str:
    options = np.get_printoptions()
    edge, shortened = max(1, options["edgeitems"]), x.size > options["threshold"]
    for axis, size in sorted(enumerate(x.shape), key=lambda pair: -pair[1]) if shortened else ():
        if size > 2 * edge + 1:  # one element more than the edges, so that NumPy puts its "..." there
            ends = (None, edge + 1, None), (size - edge, None, None)
            x = apply("concat", *(apply("getitem", x, index=((None,) * 3,) * axis + (end,)) for end in ends), axis=axis)
    (array,) = transfer.download([x._value], raises=not prefix)
    array = array.astype(np.float32) if array.dtype == dtypes.bfloat16 else array
    return np.array2string(array, separator=separator, prefix=prefix, threshold=0 if shortened else None)
