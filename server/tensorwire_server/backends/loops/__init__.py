"""Generated loops, as far as they are the same on every place: from a group of ops to the graphs to print.

Read `graph`, `recipes` and one family of recipes, then `assembly`, `stages` and `kernels`.
"""

from tensorwire_server.backends.loops import elementwise, networks, random, reductions  # noqa: F401
