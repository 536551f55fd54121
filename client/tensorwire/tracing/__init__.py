"""`jit`. A call's signature.py finds or makes a trace.py, which call.py then makes look like a call of the function."""
