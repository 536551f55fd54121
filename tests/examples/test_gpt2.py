"""examples/gpt2.py on a tiny random GPT-2, against a forward pass in float64 that has no cache."""

import json
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.special import softmax
from scipy.stats import zscore

from servers import ROOT, clean_environment

WORDS, WIDTH, HEADS, LAYERS, POSITIONS = 50, 24, 3, 2, 32
PROMPT, COUNT = [3, 14, 15, 9], 16


def write_model(folder, end=WORDS):
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (POSITIONS, WIDTH)}
    layers = {"ln_f": (WIDTH,)}
    for n in range(LAYERS):
        layers |= {f"h.{n}.ln_1": (WIDTH,), f"h.{n}.ln_2": (WIDTH,)}
        layers |= {f"h.{n}.attn.c_attn": (WIDTH, 3 * WIDTH), f"h.{n}.attn.c_proj": (WIDTH, WIDTH)}
        layers |= {f"h.{n}.mlp.c_fc": (WIDTH, 4 * WIDTH), f"h.{n}.mlp.c_proj": (4 * WIDTH, WIDTH)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    weights = {
        f"transformer.{name}": rng.normal(0, 0.1 if "bias" in name else 0.7, shape).astype("float32")
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")
    config = {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": POSITIONS}
    (folder / "config.json").write_text(json.dumps({**config, "layer_norm_epsilon": 1e-5, "eos_token_id": end}))
    letters = {"type": "BPE", "vocab": {letter(n): n for n in range(WORDS)}, "merges": []}
    plain = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": letters, "pre_tokenizer": plain, "decoder": plain}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def letter(token):
    return chr(ord("A") + token)


def text(tokens):
    return "".join(map(letter, tokens))


def greedy(folder):
    stored = load_file(folder / "model.safetensors")
    w = {name.removeprefix("transformer."): value.astype("float64") for name, value in stored.items()}

    def norm(x, name):
        return zscore(x, axis=-1) * w[f"{name}.weight"] + w[f"{name}.bias"]

    def dense(x, name):
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    tokens = list(PROMPT)
    for _ in range(COUNT):
        x = w["wte.weight"][tokens] + w["wpe.weight"][: len(tokens)]
        future = np.triu(np.full((len(x), len(x)), -np.inf), 1)
        for n in range(LAYERS):
            parts = np.split(dense(norm(x, f"h.{n}.ln_1"), f"h.{n}.attn.c_attn"), 3 * HEADS, axis=1)
            heads = [parts[head::HEADS] for head in range(HEADS)]
            mixed = [softmax(q @ k.T / np.sqrt(WIDTH / HEADS) + future, axis=1) @ v for q, k, v in heads]
            x = x + dense(np.hstack(mixed), f"h.{n}.attn.c_proj")
            h = dense(norm(x, f"h.{n}.ln_2"), f"h.{n}.mlp.c_fc")
            x = x + dense(h / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3))), f"h.{n}.mlp.c_proj")
        tokens.append(int(np.argmax(norm(x, "ln_f")[-1] @ w["wte.weight"].T)))
    return tokens


@pytest.fixture
def gpt2(server):
    def run(folder, *flags):
        command = [sys.executable, ROOT / "examples" / "gpt2.py", text(PROMPT), "--model", folder, *map(str, flags)]
        environment = clean_environment(TENSORWIRE_URL=server.url, HF_HUB_OFFLINE="1")
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    return run


def test_it_generates_the_greedy_tokens_at_one_round_trip_for_four(gpt2, tmp_path, place):
    expected = greedy(write_model(tmp_path))
    assert len(set(expected[len(PROMPT) :])) > 4, "a model that repeats itself would hide a broken cache"
    run = gpt2(tmp_path, "--tokens", COUNT, "--compare", "--repeats", 1)
    assert run.returncode == 0, run.stderr
    generated, _, *lines = run.stdout.splitlines()
    report = {name: value.strip() for name, value in (line.split(":", 1) for line in lines)}
    assert generated == text(expected)
    assert report["place"] == place
    assert report["same tokens as NumPy"] == "yes"
    assert report["round trips per token"] == f"{-(-COUNT // 4) / COUNT:.2f}"
    assert float(report["speed ratio"].split()[0]) >= 0


def test_it_stops_at_the_end_of_text(gpt2, tmp_path):
    expected = greedy(write_model(tmp_path))
    end = expected[len(PROMPT) + 5]
    run = gpt2(write_model(tmp_path, end), "--tokens", COUNT)
    assert run.stdout == text(expected[: expected.index(end, len(PROMPT))]) + "\n"


def test_it_refuses_more_tokens_than_the_model_has_positions(gpt2, tmp_path):
    run = gpt2(write_model(tmp_path), "--tokens", POSITIONS)
    assert run.returncode == 2
    assert f"may add up to {POSITIONS}" in run.stderr
