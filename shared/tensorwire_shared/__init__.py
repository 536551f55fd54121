"""What client and server agree on: types, ops, programs and the wire format. Nothing here does I/O."""

from tensorwire_shared import ops  # noqa: F401  # which fills the registry

__version__ = "0.1.0"
