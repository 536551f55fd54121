"""The PyTorch device. Importing this registers it, and the `torch.compile` back end of the same name."""

from typing import Any

import torch

from tensorwire import tree
from tensorwire.connection import sites
from tensorwire.core.transfer import session_holding
from tensorwire.tensor import foreign
from tensorwire.tensor.base import Tensor
from tensorwire.torch import autocast, backend, compiler, device, ops, patches, recovery, storage  # noqa: F401
from tensorwire.torch.emitting import emit
from tensorwire.torch.exporting.program import export
from tensorwire_shared.places import Layout

__all__ = ["as_torch", "export"]

backend.register(device)
patches.apply()
sites.pass_over(torch.__path__[0])
foreign.REMOTE_DEVICES[backend.NAME] = storage.read


def as_torch(x: Any) -> Any:
    """A Tensorwire tensor as a PyTorch one on the device, or so for each in nested containers. Nothing is moved.

    It has the value that the tensor has now. Neither later writes nor gradients pass between the two.
    """
    made: dict[int, torch.Tensor] = {}

    def convert(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in made:
            value = leaf._value
            session_holding([value])
            is_plain = value.spec.layout is Layout.NCHW
            made[id(leaf)] = storage.wrap(value if is_plain else emit("set_layout", value, layout="NCHW"))
        return made[id(leaf)]

    return tree.map_leaves(convert, x)
