"""Cells, their accounts and the interpreter. Nothing here knows of sockets or HTTP."""
