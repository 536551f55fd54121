"""What client and server agree on: types, ops, programs and the wire format. Nothing here does I/O."""

__version__ = "0.1.0"
