"""Functions that are traced into programs."""
