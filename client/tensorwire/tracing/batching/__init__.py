"""Running a block for many examples at once. Importing this registers the rules."""

from tensorwire.tracing.batching import arrays, control, indexing, networks, products  # noqa: F401
from tensorwire.tracing.batching.sums import run_with_sums
from tensorwire.tracing.batching.table import EXAMPLE, RULES, Stacked

__all__ = ["EXAMPLE", "RULES", "Stacked", "run_with_sums"]
