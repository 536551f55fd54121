"""PyTorch's own samples of its ops and modules, in float32, on the tensorwire device against the CPU.

It prints each that differs and why, and fails unless those are the ones that docs/pytorch-ops.md lists.
"""

import argparse
import copy
import itertools
import re
import sys
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

sys.path.append(str(Path(__file__).parent.parent))

import tensorwire as tw
import tensorwire.torch
from servers import serve

DEVICE, SAMPLES = "tensorwire", 4
LIST = Path(__file__).parents[2] / "docs" / "pytorch-ops.md"


class Unrepeatable(Exception):
    """The CPU refuses the sample, or gives two answers."""


def moved(tree, device):
    """Fresh leaves, with the strides and the ties of the old."""
    made = {}

    def move(x):
        if isinstance(x, torch.Tensor) and id(x) not in made:
            made[id(x)] = copied(x.detach(), device).requires_grad_(x.requires_grad)
        return made.get(id(x), device if isinstance(x, str | torch.device) and str(x) == "cpu" else x)

    return pytree.tree_map(move, tree, is_leaf=lambda x: isinstance(x, torch.Size))


def copied(x, device):
    if x.layout is not torch.strided or x.is_conj() or x.is_neg():
        return x.to(device, copy=True)
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device, copy=True)
    return x.new_empty(0, device=device).set_(whole.untyped_storage(), x.storage_offset(), x.shape, x.stride())


def outcome(fn, operands, device, seed, gradients, further=()):
    """The results and then, for one fixed weighting of them, the gradients."""
    args, kwargs = moved(operands, device)
    torch.manual_seed(seed)
    results = pytree.tree_leaves(fn(*args, **kwargs))
    leaves = [x for x in pytree.tree_leaves((args, kwargs, list(further))) if getattr(x, "requires_grad", False)]
    outputs = [x for x in results if getattr(x, "requires_grad", False)]
    if gradients and outputs and leaves:
        draw = torch.Generator().manual_seed(0)
        weights = [torch.randn(x.shape, generator=draw, dtype=x.dtype).to(x.device) for x in outputs]
        results += torch.autograd.grad(outputs, leaves, weights, allow_unused=True, materialize_grads=True)
    return [x.detach().cpu() if isinstance(x, torch.Tensor) else x for x in results]


def assert_close(found, expected):
    assert len(found) == len(expected)
    for one, other in zip(found, expected):
        if isinstance(other, torch.Tensor | int | float | complex):
            scale = float(other.nan_to_num(0, 0, 0).abs().max()) if is_inexact(other) and other.numel() else 0
            tolerance = {"rtol": 1e-3, "atol": 1e-5 + 1e-5 * scale} if is_inexact(other) else {}
            torch.testing.assert_close(one, other, equal_nan=True, **tolerance)
        else:
            assert one == other


def is_inexact(x):
    return isinstance(x, torch.Tensor) and x.layout is torch.strided and (x.is_floating_point() or x.is_complex())


def repeatable(run):
    try:
        expected = run(1)
        assert_close(run(2), expected)
    except Exception as error:
        raise Unrepeatable from error
    return expected


def check_op(info):
    if not info.supports_dtype(torch.float32, "cpu") or "empty" in info.name or info.name.startswith("resize"):
        raise Unrepeatable
    if getattr(info.op, "__name__", "") == "<lambda>" and "wrapper_set_seed" in info.op.__code__.co_names:
        unseeded(info)
    gradients = info.supports_autograd and torch.float32 in info.supported_backward_dtypes("cpu")
    torch.manual_seed(0)
    samples = list(itertools.islice(info.sample_inputs("cpu", torch.float32, requires_grad=gradients), SAMPLES))
    operands = [((sample.input, *sample.args), sample.kwargs) for sample in samples]
    expected = [repeatable(lambda seed, x=x: outcome(info.op, x, "cpu", seed, gradients)) for x in operands]
    for each, wanted in zip(operands, expected):
        assert_close(outcome(info.op, each, DEVICE, 1, gradients), wanted)


def unseeded(info):
    """Such an op seeds itself, which would make a random one seem repeatable."""
    info.op.__globals__["wrapper_set_seed"] = lambda op, *args, **kwargs: op(*args, **kwargs)


def check_module(info):
    torch.manual_seed(0)
    options = {"device": "cpu", "dtype": torch.float32, "requires_grad": True}
    for training in False, True:
        for sample in itertools.islice(info.module_inputs_func(info, training=training, **options), SAMPLES):
            if sample.forward_input is None:
                continue
            built, given = sample.constructor_input, sample.forward_input
            module = info.module_cls(*built.args, **built.kwargs).train(training)

            def run(seed, device="cpu", module=module, given=given):
                own = copy.deepcopy(module).to(device)
                results = outcome(own, (given.args, given.kwargs), device, seed, True, own.parameters())
                return results + [x.cpu() for x in own.buffers()]

            try:
                expected = repeatable(run)
            except Unrepeatable:
                continue
            assert_close(run(1, DEVICE), expected)


def failures(named, check, verbose):
    found, count = set(), 0
    for name, info in named:
        try:
            check(info)
            tw.synchronize()
        except Unrepeatable:
            continue
        except Exception as error:
            if verbose:
                raise
            found.add(name)
            print(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:170]}", flush=True)
            tw.current_session().channel.failures.clear()
        count += 1
    print(f"{count - len(found)} of {count} agree")
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these, stopping with a traceback at the first that differs")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--place", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    ops = [(".".join(filter(None, [info.name, info.variant_test_name])), info) for info in op_db]
    modules = [(info.name, info) for info in module_db]
    with serve("--kernels", options.kernels, places=options.place) as server, tw.connect(server.url):
        found = set()
        for named, check in (ops, check_op), (modules, check_module):
            chosen = [pair for pair in named if not options.names or pair[0] in options.names]
            found |= failures(chosen, check, len(options.names) == 1)
    if not options.names:
        listed = set(re.findall(r"`([\w.]+)`", " ".join(re.findall(r"^\|.*", LIST.read_text(), re.MULTILINE))))
        if found != listed:
            sys.exit(f"not listed: {sorted(found - listed)}; listed, but they agree: {sorted(listed - found)}")


if __name__ == "__main__":
    main()
