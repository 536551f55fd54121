"""The CPU: NumPy holds the storage."""
