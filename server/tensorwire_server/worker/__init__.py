"""One user's process: their sessions' sockets, published values and stored programs."""
