"""An optimiser's `fused=True` form, which `transformers.Trainer` asks for. Its counts stay on the device."""

import functools
from typing import Any

import torch
from torch import Tensor

from tensorwire.torch.promotion import working
from tensorwire.torch.table import translates


def _wide(x: Tensor) -> Tensor:
    return x.to(working(x.dtype))


def _store(x: Tensor, new: Tensor, options: dict[str, Any]) -> None:
    """A step whose gradients overflowed changes nothing."""
    overflowed = options.get("found_inf")
    x.copy_(new if overflowed is None else torch.where(overflowed.reshape(()) != 0, x, new))


def _descent(gradient: Tensor, options: dict[str, Any]) -> Tensor:
    """The gradient, which is unscaled in place, with the sign to descend by."""
    g = _wide(gradient)
    if (scale := options.get("grad_scale")) is not None:
        g = g / scale.reshape(())
        _store(gradient, g, options)
    return -g if options["maximize"] else g


def _decayed(g: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
    return g.add(weight, alpha=options["weight_decay"]) if options["weight_decay"] else g


def _adam(is_decoupled: bool, *lists: list[Tensor], lr: Any, beta1: float, beta2: float, **options: Any) -> None:
    parameters, gradients, means, squares, largest, steps = lists
    for n, parameter in enumerate(parameters):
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
