"""How a session reaches its server."""
