"""NVIDIA GPUs: CuPy holds the storage."""
