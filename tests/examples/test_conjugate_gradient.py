"""examples/conjugate_gradient.py, run as a user runs it, and its solver against a direct one."""

import re
import runpy
import subprocess
import sys

import numpy as np

import tensorwire as tw
from servers import ROOT, clean_environment

SCRIPT = ROOT / "examples" / "conjugate_gradient.py"


def test_the_whole_solve_is_one_round_trip(server):
    environment = clean_environment(TENSORWIRE_URL=server.url)
    run = subprocess.run([sys.executable, SCRIPT, "--size", "32"], capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    rows = re.findall(r"(\w+) +iterations (\d+)  relative residual (\S+)  round trips (\d+)", run.stdout)
    assert [mode for mode, *_ in rows] == ["eager", "jit"]
    for mode, iterations, residual, waits in rows:
        assert 32 < int(iterations) < 200 and float(residual) <= 1e-8
        assert int(waits) == (1 if mode == "jit" else int(iterations) + 2)


def test_it_agrees_with_a_direct_solver_and_stops_when_told(any_session):
    example, size = runpy.run_path(str(SCRIPT)), 6
    solve, stencil = tw.jit(example["conjugate_gradient"]), example["laplacian"]
    line = 2 * np.eye(size) - np.eye(size, k=1) - np.eye(size, k=-1)
    matrix = np.kron(line, np.eye(size)) + np.kron(np.eye(size), line)
    b = np.random.default_rng(1).normal(size=(size, size))
    x, count = tw.to_numpy(solve(stencil, b, 1e-12, 100))
    np.testing.assert_allclose(x.ravel(), np.linalg.solve(matrix, b.ravel()), atol=1e-10)
    assert 0 < solve(stencil, b, 1e-2, 100)[1].item() < count
    assert solve(stencil, b, 1e-12, 3)[1].item() == 3
    x, count = tw.to_numpy(solve(stencil, 0 * b, 1e-12, 100))
    assert (x.any(), count) == (False, 0)
