"""The compose file and the images' pins. `make test-image` builds and runs the images."""

import os
import subprocess
import sys

import pytest
import yaml

from outside import program
from servers import ROOT
from tensorwire_server.backends import machine
from tensorwire_server.settings import Settings

GATE = "needs-token-or-users-file"


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    empty = tmp_path_factory.mktemp("compose") / "env"  # in place of docker/.env
    empty.touch()
    profiles = [word for profile in ("cpu", "gpu", "cluster") for word in ("--profile", profile)]
    words = [
        program("docker-compose"),
        "--file",
        ROOT / "docker/compose.yaml",
        "--env-file",
        empty,
        *profiles,
        "config",
    ]
    return yaml.safe_load(subprocess.check_output(words, env={"PATH": os.environ["PATH"], "TENSORWIRE_TOKEN": "t"}))


@pytest.mark.parametrize("profile", ["cpu", "gpu", "cluster"])
def test_each_server_restarts_and_has_time_to_stop(compose, profile):
    server = compose["services"][profile]
    assert (server["profiles"], server["restart"]) == ([profile], "unless-stopped")
    assert int(server["stop_grace_period"].removesuffix("s")) > Settings.model_fields["grace"].default
    assert server["depends_on"][GATE]["condition"] == "service_completed_successfully"
    assert server["environment"]["TENSORWIRE_TOKEN"] == "t" and "127.0.0.1" in str(server["ports"])
    assert {name.removeprefix("TENSORWIRE_").lower() for name in server["environment"]} <= set(Settings.model_fields)


@pytest.mark.parametrize("given", [None, "TENSORWIRE_TOKEN", "TENSORWIRE_TOKEN_FILE", "TENSORWIRE_USERS"])
def test_nothing_starts_without_a_token_or_a_users_file(compose, given):
    gate = compose["services"][GATE]
    variables = {name: "a '$(b)" if name == given else "" for name in gate["environment"]}
    words = [word.replace("$$", "$") for word in gate["entrypoint"]]
    result = subprocess.run(words, env=variables, capture_output=True, text=True)
    assert (result.returncode, "TENSORWIRE_TOKEN" in result.stderr) == ((0, False) if given else (1, True))


def test_dask_is_on_a_private_network(compose):
    assert compose["networks"]["dask"]["internal"]
    for service in map(compose["services"].get, ("scheduler", "worker")):
        assert list(service["networks"]) == ["dask"] and "ports" not in service and "environment" not in service
        assert service["build"] == compose["services"]["cluster"]["build"]


def requirements(folder, extras):
    words = [sys.executable, "docker/requirements.py", folder, extras]
    return subprocess.run(words, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize("major", [12, 13])
def test_a_cuda_image_pins_its_own_toolkit(tmp_path, major):
    assert requirements(tmp_path, f"cuda{major}, cluster").returncode == 0
    (toolkit,) = [pin for pin in (tmp_path / "pins.txt").read_text().splitlines() if pin.startswith("cuda-toolkit")]
    assert toolkit.startswith(f"cuda-toolkit=={major}.")
    assert all(name in (tmp_path / "run.txt").read_text() for name in (f"cupy-cuda{major}x", "dask", "fastapi"))


@pytest.mark.parametrize(("major", "has_aten"), [(13, True), (12, False)])
def test_an_image_gets_only_a_pytorch_for_its_own_cuda(tmp_path, major, has_aten):
    assert requirements(tmp_path, f"cuda{major},torch").returncode == 0
    assert ("torch>=" in (tmp_path / "run.txt").read_text()) == has_aten
    assert ("torch===" in (tmp_path / "pins.txt").read_text()) == has_aten


@pytest.mark.parametrize("extras", ["cuda", "cuda12,cuda13"])
def test_unknown_extras_are_refused(tmp_path, extras):
    assert f"not {extras}" in requirements(tmp_path, extras).stderr


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_the_memory_available_is_the_containers(tmp_path, file):
    (tmp_path / "memory").mkdir()
    (tmp_path / file).write_text("max\n")
    assert machine.memory_bytes(tmp_path) > 1 << 28
    (tmp_path / file).write_text(f"{1 << 28}\n")
    assert machine.memory_bytes(tmp_path) == 1 << 28
