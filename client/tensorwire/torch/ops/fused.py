"""An optimiser's `fused=True` form, which `transformers.Trainer` asks for. Its counts stay on the device."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tensorwire.core.sink import Value
from tensorwire.torch.emitting import emit
from tensorwire.torch.ops.foreach import lerp, promisable, promise_operands
from tensorwire.torch.promises import Promise, keep_all
from tensorwire.torch.promotion import working
from tensorwire.torch.storage import holder_of, read, write
from tensorwire.torch.table import translates
from tensorwire_shared import dtypes


def _wide(x: Tensor) -> Tensor:
    return x.to(working(x.dtype))


def _store(x: Tensor, new: Tensor, options: dict[str, Any]) -> None:
    """A step whose gradients overflowed or failed changes nothing."""
    overflowed = options.get("found_inf")
    new = new if overflowed is None else torch.where(overflowed.reshape(()) != 0, x, new)
    write(x, read(new), guarded=True)


def _descent(gradient: Tensor, options: dict[str, Any]) -> Tensor:
    """The gradient, which is unscaled in place, with the sign to descend by."""
    g = _wide(gradient)
    if (scale := options.get("grad_scale")) is not None:
        g = g / scale.reshape(())
        _store(gradient, g, options)
    return -g if options["maximize"] else g


def _decayed(g: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
    return g.add(weight, alpha=options["weight_decay"]) if options["weight_decay"] else g


def _mean_square(square: Value, g: Value, kept: Value, share: Value) -> Value:
    return emit("add", emit("multiply", square, kept), emit("multiply", emit("multiply", g, share), g))


def _adam_step(weight: Value, mean: Value, square: Value, step: Value, *numbers: Value) -> Value:
    (lr, beta1, beta2, eps, kept), count = numbers, emit("astype", step, dtype=dtypes.float64)
    first, second = (emit("subtract", 1.0, emit("pow", beta, count)) for beta in (beta1, beta2))
    rate, correction = (
        emit("astype", x, dtype=weight.spec.dtype) for x in (emit("divide", lr, first), emit("sqrt", second))
    )
    scale = emit("add", emit("divide", emit("sqrt", square), correction), eps)
    return emit("subtract", emit("multiply", weight, kept), emit("divide", emit("multiply", mean, rate), scale))


def _promise_adam(row: Sequence[Tensor], lr: float, beta1: float, beta2: float, eps: float, decay: float) -> bool:
    """Make a plain update one instruction, unless its tensors are of 16 bits, or not whole and alike."""
    operands, step = promise_operands(row[:4]), promisable(row[4])
    if operands is None or step is None or step.spec.shape or step.owner is not operands[0].owner:
        return False
    weight, g, mean, square = operands
    if weight.spec.dtype in dtypes.HALVES or not all(map(promisable, row[2:4])):
        return False
    mean, square = Promise(*lerp(mean, g, 1.0 - beta1)), Promise(_mean_square, [square, g, beta2, 1.0 - beta2])
    weight = Promise(_adam_step, [weight, mean, square, step, lr, beta1, beta2, eps, 1.0 - lr * decay])
    for promise, x in (mean, row[2]), (square, row[3]), (weight, row[0]):
        promise.settle_on(holder_of(x))
    return True


def _adam(is_decoupled: bool, *lists: list[Tensor], lr: Any, beta1: float, beta2: float, **options: Any) -> None:
    parameters, gradients, means, squares, largest, steps = lists
    extras = options["amsgrad"], options["maximize"], options["weight_decay"] and not is_decoupled
    is_plain = not (any(extras) or any(isinstance(x, Tensor) for x in (lr, *options.values())))
    for n, parameter in enumerate(parameters):
        row = parameter, gradients[n], means[n], squares[n], steps[n]
        if is_plain and _promise_adam(row, lr, beta1, beta2, options["eps"], options["weight_decay"]):
            continue
        weight, g = _wide(parameter), _descent(gradients[n], options)
        if not is_decoupled:
            g = _decayed(g, weight, options)
        elif options["weight_decay"]:
            weight = weight * (1 - lr * options["weight_decay"])
        mean, square = _wide(means[n]).lerp(g, 1 - beta1), (_wide(squares[n]) * beta2).addcmul(g, g, value=1 - beta2)
        _store(means[n], mean, options)
        _store(squares[n], square, options)
        if options["amsgrad"]:
            square = square.maximum(largest[n])
            _store(largest[n], square, options)
        step = steps[n].double()
        rate, correction = lr / (1 - beta1**step), (1 - beta2**step).sqrt()
        _store(parameter, weight - rate * mean / (square.sqrt() / correction + options["eps"]), options)
    keep_all()


translates("_fused_adam_ _fused_adam_.tensor_lr")(functools.partial(_adam, False))
translates("_fused_adamw_ _fused_adamw_.tensor_lr")(functools.partial(_adam, True))


@translates("_fused_sgd_ _fused_sgd_.tensor_lr")
def _sgd(*lists: list[Tensor], lr: Any, momentum: float, **options: Any) -> None:
    parameters, gradients, velocities = lists
    for n, parameter in enumerate(parameters):
        weight = _wide(parameter)
        g = _decayed(_descent(gradients[n], options), weight, options)
        if velocities:
            is_first = options["is_first_step"]
            velocity = g if is_first else (_wide(velocities[n]) * momentum).add(g, alpha=1 - options["dampening"])
            _store(velocities[n], velocity, options)
            g = g.add(velocity, alpha=momentum) if options["nesterov"] else velocity
        _store(parameter, weight - lr * g, options)
