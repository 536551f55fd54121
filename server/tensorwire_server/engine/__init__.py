"""Sessions, the tensor store and the executor. Nothing here knows HTTP."""
