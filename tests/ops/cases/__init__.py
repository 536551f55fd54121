"""For each op: how to draw a call, and what NumPy, SciPy or plain code makes of it."""

from ops.cases import arrays, matrices, networks, whole_ops
from ops.cases.table import CASES

__all__ = ["CASES", "arrays", "matrices", "networks", "whole_ops"]
