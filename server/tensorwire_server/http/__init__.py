"""The HTTP side of the server: routes, the two batch transports, and the guard in front of them."""
