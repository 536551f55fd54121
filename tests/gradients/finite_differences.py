"""Checks a function's gradients against central differences along random directions."""

import numpy as np

import tensorwire as tw

STEP = 1e-6


def leaves(arrays):
    tensors = [tw.asarray(array) for array in arrays]
    for x in tensors:
        x.stop_gradient = False
    return tensors


def results(fn, tensors):
    """The floating results, as a list."""
    found = fn(*tensors)
    return [out for out in (found if isinstance(found, tuple | list) else [found]) if out.dtype.kind in "fc"]


def noise(rng, like):
    real, imaginary = rng.normal(size=(2, *like.shape))
    return np.asarray(real + 1j * imaginary if like.dtype.kind == "c" else real)


def pullback(fn, count):
    """The function from `count` inputs, followed by a cotangent for each result, to the inputs' gradients."""

    def pull(*tensors):
        inputs = list(tensors[:count])
        grads = tw.grad(results(fn, inputs), inputs, list(tensors[count:]), create_graph=True, allow_unused=True)
        return [tw.zeros_like(x) if g is None else g for g, x in zip(grads, inputs)]

    return pull


def check(fn, arrays, order=2, seed=0):
    """The loss is Re<w, fn(x)>. Its slope along v must be Re<gradient, v>, which is the complex convention too."""
    rng = np.random.default_rng(seed)
    inputs = leaves(arrays)
    outputs = results(fn, inputs)
    assert outputs
    weights = [noise(rng, out) for out in outputs]

    def loss(position, shift):
        moved = [array + shift if n == position else array for n, array in enumerate(arrays)]
        return sum(np.vdot(w, out).real for w, out in zip(weights, tw.to_numpy(results(fn, leaves(moved)))))

    grads = tw.grad(outputs, inputs, weights, allow_unused=True)
    for position, (x, grad) in enumerate(zip(inputs, grads)):
        direction = noise(rng, x)
        expected = (loss(position, STEP * direction) - loss(position, -STEP * direction)) / (2 * STEP)
        if grad is not None:
            assert (grad.shape, grad.dtype, grad.place) == (x.shape, x.dtype, x.place)
        found = 0 if grad is None else np.vdot(grad.numpy(), direction).real
        np.testing.assert_allclose(found, expected, rtol=2e-5, atol=2e-6, err_msg=f"input {position}, {order=}")
    if order > 1:
        check(pullback(fn, len(arrays)), [*arrays, *weights], order - 1, seed + 1)


def recorded_ops(fn, arrays):
    """The names of the nodes that a call leaves on the tape."""
    stack, seen = [out.grad_node for out in results(fn, leaves(arrays))], set()
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack += [edge[0] for edge in node.edges if edge]
    return {node.name for node in seen}
