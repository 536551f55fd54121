"""The Tensorwire server: the engine, its back ends, the HTTP API and the command line."""
