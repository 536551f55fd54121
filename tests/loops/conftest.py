import pytest

import outside
from loops import groups, host_compiler
from tensorwire_server.backends.cpu.compiler import is_supported
from tensorwire_server.backends.cuda import compiler


@pytest.fixture(params=["cpu", "cuda"])
def target(request, monkeypatch):
    """Each printer in turn. The CUDA source is built for the CPU."""
    if request.param == "cpu":
        if not is_supported():
            pytest.skip("this processor has no generated loops")
        return groups.HOST
    outside.program("g++")
    monkeypatch.setattr(compiler, "kernel", host_compiler.kernel)
    return groups.DEVICE
