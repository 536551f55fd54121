"""examples/sentence_encoder.py, with the real weights."""

import re
import subprocess
import sys

import pytest
from huggingface_hub import hf_hub_download

from outside import program
from servers import ROOT, clean_environment


def test_both_clients_get_pytorchs_embeddings(tmp_path):
    program("curl")
    try:
        hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
    except OSError as error:
        pytest.skip(f"needs the model from the Hugging Face hub: {error}")
    command = [sys.executable, ROOT / "examples/sentence_encoder.py"]
    run = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert run.returncode == 0, run.stderr
    errors = re.findall(r"\(3, 384\), within (\S+) of", run.stdout)
    assert len(errors) == 2 and max(map(float, errors)) < 1e-4
    same, alike, unlike = (float(line.split()[0]) for line in run.stdout.splitlines()[-3:])
    assert same == 1 and alike > unlike + 0.2
