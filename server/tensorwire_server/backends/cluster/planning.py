"""Which ops run on the cluster, and how each becomes a graph."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask import delayed
from dask.task_spec import TaskRef

from tensorwire_server.backends.base import Array
from tensorwire_server.backends.cluster import chunks
from tensorwire_server.backends.cluster.kernels import CLUSTER_KERNELS, REMEDY
from tensorwire_server.backends.cluster.tasks import OnChunks
from tensorwire_shared.calls import Call
from tensorwire_shared.errors import UnsupportedError
from tensorwire_shared.registry import OPS
from tensorwire_shared.specs import Spec

COPIES = frozenset(("assign", "copy_to", "set_layout"))
ELEMENTWISE = frozenset(name for name, op in OPS.items() if op.elementwise) | {"real", "imag"}
# Their shared kernels are array code that Dask can distribute.
_SHARED = """
    arange random_normal random_uniform random_integers dropout
    sum prod min max mean var std vector_norm any all count_nonzero cumulative_sum cumulative_prod
    permute_dims concat stack roll softmax log_softmax layer_norm normalize normalize_gradient
"""
SUPPORTED = frozenset((*COPIES, *ELEMENTWISE, *CLUSTER_KERNELS, *_SHARED.split(), "cond", "while_loop", "run"))


def check(call: Call, inputs: Sequence[Spec], outputs: Sequence[Spec], elements: int) -> None:
    """Refuse the forms of supported ops that would have to gather a tensor."""
    name, problem = call.name, None
    if name in ("getitem", "setitem", "scatter_add"):
        problem = "indexing by tensors" if not all(x.weak for x in inputs[1 + (name != "getitem") :]) else None
    elif name == "pad" and call.attrs["mode"] != "constant":
        problem = f"the mode {call.attrs['mode']}"
    elif name in ("qr", "svd", "svdvals", "solve") and any(x.size > elements for x in (*inputs, *outputs)):
        if any(spec.ndim != 2 for spec in inputs):
            problem = "a stack of matrices that is larger than a chunk"
        elif (inputs[0].shape[1] if name == "qr" else min(inputs[0].shape)) ** 2 > elements:
            problem = f"a matrix of more than {int(elements**0.5):,} columns"
        elif call.attrs.get("full_matrices") or call.attrs.get("mode") == "complete":
            problem = 'a full square factor (pass full_matrices=False, or mode="reduced")'
        elif name == "qr" and inputs[0].shape[0] < inputs[0].shape[1]:
            problem = "a wide matrix"
    if problem:
        raise UnsupportedError(f"{name}: {problem} does not run on cluster; {REMEDY}")


def _split(call: Call, operands: Sequence[Any]) -> tuple[OnChunks, list[Array]]:
    numbers = tuple(None if isinstance(x, da.Array) else x for x in operands)
    return OnChunks(call.packed, numbers), [x for x in operands if isinstance(x, da.Array)]


def empty(outputs: Sequence[Spec]) -> Callable[..., Any]:
    """Dask mishandles many ops on arrays of no elements, and there is nothing to compute."""

    def run(*operands: Any) -> Any:
        results = [chunks.assemble(chunks.slabs(s.shape, 1), s.dtype, [(np.empty, s.shape, s.dtype)]) for s in outputs]
        return results[0] if len(results) == 1 else tuple(results)

    return run


def in_one_task(call: Call, outputs: Sequence[Spec]) -> Callable[..., Any]:
    """For an op whose operands and results each fit a chunk."""

    def run(*operands: Any) -> Any:
        fn, arrays = _split(call, operands)
        arrays = [x.rechunk(-1) if x.npartitions > 1 else x for x in arrays]
        cuts = [tuple((size,) for size in spec.shape) for spec in outputs]
        if len(outputs) == 1:
            return chunks.assemble(
                cuts[0], outputs[0].dtype, [(fn, *(chunks.references(x)[0] for x in arrays))], arrays
            )
        several = delayed(fn)(*arrays)
        return tuple(
            chunks.assemble(cut, spec.dtype, [(operator.getitem, TaskRef(several.key), n)], [several])
            for n, (cut, spec) in enumerate(zip(cuts, outputs))
        )

    return run


def chunk_by_chunk(call: Call, out: Spec, elements: int) -> Callable[..., Any]:
    """For an elementwise op. The operands are cut as one of the result's shape is, if there is one."""
    axes = tuple(range(out.ndim))

    def run(*operands: Any) -> Array:
        fn, arrays = _split(call, operands)
        if call.variables and len(arrays) > 1:
            arrays[-1] = chunks.reshape(arrays[-1], (), elements)
        cuts = next((x.chunks for x in arrays if x.shape == out.shape), None) or chunks.slabs(out.shape, elements)
        pairs = [part for x in arrays for part in (chunks.aligned(x, cuts), axes[out.ndim - x.ndim :])]
        meta = np.empty((0,) * out.ndim, out.dtype)
        return da.blockwise(fn, axes, *pairs, meta=meta, token=call.name)

    return run
