"""Copies between places and layouts, assignment, and counters."""

from typing import Any, TypeVar

from tensorwire import tree
from tensorwire.functions.arguments import tensor
from tensorwire.structured import SelectedRows, TensorArray
from tensorwire.tensor import ties, writes
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.copies import copies_on, downloaded
from tensorwire.tensor.dispatch import apply
from tensorwire.tensor.rules import gradient
from tensorwire_shared.attributes import Var
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError
from tensorwire_shared.places import Layout
from tensorwire_shared.scalar import Scalar

_V = TypeVar("_V")


def copy_to(x: _V, place: object, blocking: bool = True) -> _V:
    """A copy on `place`, made on the server. `x` is a tensor, a structured value, or nested containers of them.

    With `blocking=False` the call returns at once and the copy may overlap other work; later ops still see all of it.
    """
    leaves, structure = tree.flatten(x)
    return tree.unflatten(structure, copies_on(place, leaves, blocking))  # type: ignore[no-any-return]


gradient("copy_to", lambda g: g)  # the engine takes it back to the source's place


def to_numpy(x: Any) -> Any:
    """Nested containers with every tensor in them downloaded, in one round trip."""
    leaves, structure = tree.flatten(x)
    return tree.unflatten(structure, downloaded(leaves))


def assign(x: Any, output: Any = None) -> Any:
    """An independent copy of a tensor or structured value. `output`, if given, becomes it, shape and dtype included."""
    if isinstance(x, TensorArray | SelectedRows):
        parts, structure = tree.flatten(x)
        copy = tree.unflatten(structure, ties.map_once(assign, parts))
        if output is None:
            return copy
        if type(output) is type(x):
            vars(output).update(vars(copy))
            return output
    elif output is None:
        return apply("assign", x)
    elif isinstance(output, Tensor):
        writes.overwrite(output, to_tensor(x, near=output))
        return output
    raise InvalidTypeError(f"assign: cannot assign a {type(x).__name__} to a {type(output).__name__}")


gradient("assign", lambda g: g)


def increment(x: Tensor, value: Any = 1, inplace: bool = True) -> Tensor:
    """Add a number, or a one-element tensor, to every element, keeping the dtype. Integers take only whole steps."""
    operands, step = ([value], Var(1)) if isinstance(value, Tensor) else ([], Scalar(value))
    if inplace and isinstance(x, Tensor):
        return writes.update(x, "increment", *operands, value=step)
    return apply("increment", x, *operands, value=step)


gradient("increment", lambda g: g, lambda g: g)


def to_layout(x: Tensor, layout: Layout | str) -> Tensor:
    """A batch of images with its axes in the order of `layout`: `x` itself if they are already."""
    x, layout = tensor(x), Layout(layout)
    if x.layout is layout:
        return x
    if x.ndim != 4:
        raise InvalidArgumentError(f"to_layout: a batch of images has 4 axes, but the shape is {x.shape}")
    permuted = apply("permute_dims", x, axes=(0, 2, 3, 1) if layout is Layout.NHWC else (0, 3, 1, 2))
    return apply("set_layout", permuted, layout=layout.value)


gradient("set_layout", lambda g, x_like: apply("set_layout", g, layout=x_like.layout.value))
