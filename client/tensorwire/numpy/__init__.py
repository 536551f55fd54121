"""NumPy's functions, with the data on the server."""
