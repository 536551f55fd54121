"""Static programs: ops are recorded instead of sent, and the server runs the whole of them by id."""

from tensorwire.static.control_flow import cond, while_loop
from tensorwire.static.executor import Executor
from tensorwire.static.program import Program, data, default_main_program, gradients, program_guard
from tensorwire.static.serving import serve, unserve
from tensorwire.tensor.scope import device_guard

__all__ = [
    "Executor",
    "Program",
    "cond",
    "data",
    "default_main_program",
    "device_guard",
    "gradients",
    "program_guard",
    "serve",
    "unserve",
    "while_loop",
]
