"""Requests that schemathesis makes up from our own OpenAPI document get no 5xx. docs/security.md has a longer run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from servers import clean_environment

QUICK = "--phases examples,fuzzing --max-examples 10"


@pytest.mark.timeout(3600 if "SCHEMATHESIS_OPTIONS" in os.environ else 300)
def test_generated_requests_get_no_server_error(team, tmp_path):
    vision, logged = team.add("vision", "32MiB"), len(team.server.log())
    session = vision.open()
    environment = clean_environment(
        SCHEMATHESIS_HOOKS=str(Path(__file__).with_name("schemathesis_hooks.py")),
        SESSION=session.rpartition("/")[2],
        BATCH_SESSION=vision.open("batches").rpartition("/")[2],
        TENSOR=vision.http.post(f"{session}/tensors", json={"data": [1, 2]}).json()["id"],
    )
    options = "--checks not_a_server_error --seed 1 --suppress-health-check all --warnings off --request-timeout 60"
    arguments = [f"{vision.url}/openapi.json", "--header", f"Authorization: Bearer {vision.token}", *options.split()]
    arguments += os.environ.get("SCHEMATHESIS_OPTIONS", QUICK).split()
    done = subprocess.run([sys.executable, "-m", "schemathesis.cli", "run", *arguments], cwd=tmp_path, env=environment)
    assert done.returncode == 0
    assert vision.status()["ops"] > 0
    assert "Traceback" not in team.server.log()[logged:]
