"""examples/train_digits.py, run as a user runs it."""

import re
import subprocess
import sys

import pytest

from servers import ROOT, clean_environment


def test_both_ways_learn_alike_and_wait_once_an_epoch(server):
    command, environment = (
        [sys.executable, ROOT / "examples" / "train_digits.py"],
        clean_environment(TENSORWIRE_URL=server.url),
    )
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    losses = {}
    for mode in "eager", "program":
        losses[mode] = list(map(float, re.findall(rf"{mode} +epoch +\d+  loss (\S+)", run.stdout)))
        summary = re.search(rf"{mode}: (\d+) of (\d+) held-out digits right, (\d+) round trips", run.stdout)
        right, held_out, waits = map(int, summary.groups())
        assert right / held_out >= 0.95
        assert waits == len(losses[mode]) > 1
    assert losses["program"] == pytest.approx(losses["eager"], abs=0.01)
