"""What client and server agree on: types, ops, programs, file formats and the wire format."""

from tensorwire_shared import ops  # noqa: F401  # which fills the registry

__version__ = "0.1.0"
