"""examples/demo.py, run as a user runs it, against scikit-learn's own classifier."""

import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

from servers import ROOT, clean_environment, serve


def demo(**variables):
    command = [sys.executable, ROOT / "examples" / "demo.py"]
    return subprocess.run(command, capture_output=True, text=True, env=clean_environment(**variables))


def report(run):
    assert run.returncode == 0, run.stderr
    return {name: value.strip() for name, value in (line.split(":", 1) for line in run.stdout.splitlines())}


@pytest.fixture(scope="module")
def expected():
    pixels, labels = load_digits(return_X_y=True)
    known, unknown = np.split(np.random.default_rng(0).permutation(len(labels)), [1200])
    guesses = KNeighborsClassifier(1).fit(pixels[known], labels[known]).predict(pixels[unknown])
    correct = guesses == labels[unknown]
    return {
        "transport": "stream",
        "shape": str(guesses.shape),
        "dtype": "int64",
        "accuracy": f"{correct.mean():.2%} ({correct.sum()} of {correct.size} digits)",
        "round trips": "1",
    }


def test_it_starts_a_private_server(expected, place):
    assert report(demo(TENSORWIRE_PLACES=f"cpu,{place}")) == {**expected, "place": place}


def test_it_uses_the_server_and_token_in_the_environment(expected):
    with serve("--token", "secret", places="cpu:1,cpu") as server:
        accepted = demo(TENSORWIRE_URL=server.url, TENSORWIRE_TOKEN="secret")
        refused = demo(TENSORWIRE_URL=server.url)
    assert report(accepted) == {**expected, "place": "cpu:1"}
    assert refused.returncode == 1
    assert "TENSORWIRE_TOKEN" in refused.stderr
    assert "Traceback" not in refused.stderr
