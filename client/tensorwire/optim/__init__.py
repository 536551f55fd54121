"""Optimisers and gradient clipping. State and settings are tensors, so a step can be traced into a program."""

from tensorwire.optim.adamw import AdamW
from tensorwire.optim.base import Optimizer
from tensorwire.optim.clipping import clip_by_norm, clip_by_value, clip_grad_norm_, clip_grad_value_
from tensorwire.optim.sgd import SGD

__all__ = ["SGD", "AdamW", "Optimizer", "clip_by_norm", "clip_by_value", "clip_grad_norm_", "clip_grad_value_"]
