"""Reverse-mode gradients: a tape on the client, whose rules emit ordinary ops."""
