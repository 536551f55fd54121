"""Asking for a GPU that cannot be used is an error that gives the cause, never a fall back to the CPU."""

import importlib.util
import re
import subprocess

import httpx
import pytest

import tensorwire as tw
from servers import COMMAND, clean_environment, serve

SHADOWS = {
    "missing": ("raise ModuleNotFoundError(name='cupy')", "CuPy is not installed.*cuda13"),
    "broken": ("import a_library_of_cupy", "CUDA is not usable.*a_library_of_cupy"),
}


@pytest.fixture(params=["hidden", *SHADOWS])
def fault(request, tmp_path):
    """Variables under which no GPU can be used, even where there is one, and the cause that must be given."""
    if request.param == "hidden":
        if importlib.util.find_spec("cupy") is None:
            pytest.skip("CuPy has no wheel for this platform")
        return {"CUDA_VISIBLE_DEVICES": ""}, "CUDA is not usable: cudaError(InsufficientDriver|NoDevice)"
    source, cause = SHADOWS[request.param]
    (tmp_path / "cupy.py").write_text(source)
    return {"PYTHONPATH": str(tmp_path)}, cause


def test_serve_refuses_to_start(fault):
    variables, cause = fault
    command = [*COMMAND, "serve", "--port", "0", "--places", "gpu:0,cpu"]
    run = subprocess.run(command, capture_output=True, text=True, env=clean_environment(**variables), timeout=60)
    assert (run.returncode, run.stdout) == (1, "")
    assert re.fullmatch(f"tensorwire: cannot use gpu:0: {cause}.*\n", run.stderr), run.stderr


def test_copy_to_gives_the_cause_and_loses_nothing(fault):
    variables, cause = fault
    with serve(places="auto", env=variables) as server, tw.connect(server.url) as session:
        assert session.places == ["cpu"]
        x = tw.asarray([1, 2, 3])
        for place, blocking in ("gpu:0", True), ("cuda:0", False):
            with pytest.raises(tw.TensorwireError, match=f"gpu:0.*{cause}"):
                x.copy_to(place, blocking=blocking)
        assert (x + 1).numpy().tolist() == [2, 3, 4]

        body = {"inputs": [{"dtype": "int64", "shape": [1], "data": [1]}], "attrs": {"place": "gpu:0"}}
        reply = httpx.post(f"{server.url}/v1/ops/copy_to", json=body, trust_env=False)
        assert reply.status_code == 400
        assert re.search(cause, reply.json()["error"]["message"])


def test_a_gpu_that_was_left_out_is_said_to_be():
    with serve(places="cpu") as server, tw.connect(server.url), pytest.raises(ValueError, match="--places"):
        tw.asarray([1]).copy_to("gpu:0")
