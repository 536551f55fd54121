"""Running the same PyTorch code on the CPU and on the device."""

import copy

import torch
from torch.utils import _pytree as pytree

import tensorwire as tw

DEVICE = "tensorwire"


def same(found, expected, **tolerance):
    torch.testing.assert_close(found, expected, check_device=False, equal_nan=True, **tolerance)


def agree(fn, *args, **tolerance):
    """`fn` gets its own copies of the tensors and modules."""
    results = []
    for device in "cpu", DEVICE:
        moved = [x.to(device) if hasattr(x, "to") else x for x in copy.deepcopy(args)]
        results.append(fn(*moved))
    assert all(x.device.type == DEVICE for x in pytree.tree_leaves(results[1]) if isinstance(x, torch.Tensor))
    same(results[1], results[0], **tolerance)


def trained(model, loss_of, optimiser, steps=3):
    """The losses, and then all of the model's state."""
    losses = []
    for _ in range(steps):
        optimiser.zero_grad()
        loss = loss_of(model)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        losses.append(loss.detach())
    return losses, dict(model.state_dict())


def ops_of(fn):
    """The names of the ops that it runs on the server, fused or not."""
    tw.synchronize()
    with tw.profile() as profile:
        fn()
    names = " ".join(event.name for event in profile.op_events)
    return set(names.replace("(", " ").replace(")", " ").replace(",", " ").split())
