"""Generate text with GPT-2 on a Tensorwire server, greedily and with a key-value cache.

    pip install ".[examples]"
    python examples/gpt2.py "The history of the city began when" --tokens 32 --compare

It uses the server in TENSORWIRE_URL, with TENSORWIRE_TOKEN, or starts a private one. The default model is Hugging
Face's distilbert/distilgpt2 (Apache-2.0), a download of about 340 MB that is kept in the hub's cache.
"""

import argparse
import itertools
import json
import math
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import tensorwire as tw

TOKENS_PER_READ = 4
SETTLE_SECONDS = 0.5  # BLAS threads spin for a while after their last product, and would slow the other process


class NumpyLayers:
    """What the model takes from `tw.nn`, in plain NumPy."""

    @staticmethod
    def layer_norm(x, weight, bias, eps):
        centred = x - x.mean(axis=-1, keepdims=True)
        return centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + eps) * weight + bias

    @staticmethod
    def gelu(x, approximate):
        return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))

    @staticmethod
    def scaled_dot_product_attention(query, key, value, attn_mask):
        scores = np.where(attn_mask, query @ key.mT / math.sqrt(query.shape[-1]), -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True) @ value


class GPT2:
    """The model, for either library: `xp` and `nn` are `tw` and `tw.nn`, or `np` and `NumpyLayers`."""

    def __init__(self, config, weights, xp, nn):
        self.config, self.xp, self.nn = config, xp, nn
        self.weights = {name.removeprefix("transformer."): value for name, value in weights.items()}
        # The position is an array and the cache has a fixed size, so one trace serves every token after the prompt.
        self.step = tw.jit(self.next_token) if xp is tw else self.next_token

    def norm(self, x, name):
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return self.nn.layer_norm(x, weight, bias, self.config["layer_norm_epsilon"])

    def dense(self, x, name):
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def attend(self, x, name, cache, positions, visible):
        """Add the keys and values of `x` to the cache, in place, and attend to those that are visible."""
        count, heads = len(x), self.config["n_head"]
        parts = self.dense(x, f"{name}.c_attn").reshape(count, 3, heads, -1).transpose(1, 2, 0, 3)
        cache[:, :, positions] = parts[1:]
        mixed = self.nn.scaled_dot_product_attention(parts[0], cache[0], cache[1], attn_mask=visible)
        return self.dense(mixed.transpose(1, 0, 2).reshape(count, -1), f"{name}.c_proj")

    def next_token(self, ids, positions, caches):
        """The most likely token after `ids`, and its position, each as an array of one element."""
        x = self.weights["wte.weight"][ids] + self.weights["wpe.weight"][positions]
        visible = self.xp.arange(caches[0].shape[2]) <= positions[:, None]
        for layer, cache in enumerate(caches):
            name = f"h.{layer}"
            x = x + self.attend(self.norm(x, f"{name}.ln_1"), f"{name}.attn", cache, positions, visible)
            hidden = self.dense(self.norm(x, f"{name}.ln_2"), f"{name}.mlp.c_fc")
            x = x + self.dense(self.nn.gelu(hidden, approximate=True), f"{name}.mlp.c_proj")
        logits = self.weights["wte.weight"] @ self.norm(x[-1], "ln_f")
        return self.xp.argmax(logits, keepdims=True), positions[-1:] + 1

    def steps(self, prompt, count):
        """Each next token as an array of one element, which is fed back without being read."""
        heads, dtype = self.config["n_head"], self.weights["wte.weight"].dtype
        shape = (2, heads, len(prompt) + count, self.config["n_embd"] // heads)
        caches = [self.xp.zeros(shape, dtype=dtype) for _ in range(self.config["n_layer"])]
        ids, positions = self.xp.asarray(prompt), self.xp.arange(len(prompt))
        for _ in range(count):
            ids, positions = self.step(ids, positions, caches)
            yield ids

    def tokens(self, prompt, count):
        """Exactly `count` tokens. Reading a few is the only wait for the server."""
        steps = self.steps(prompt, count)
        while few := list(itertools.islice(steps, TOKENS_PER_READ)):
            yield from self.xp.concat(few).tolist()

    def generate(self, prompt, count):
        """Up to `count` tokens, ending before the end-of-text token."""
        return itertools.takewhile(lambda token: token != self.config["eos_token_id"], self.tokens(prompt, count))


def model_file(model, name):
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def timed(model, prompt, count):
    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    tokens = list(model.tokens(prompt, count))
    return tokens, time.perf_counter() - start


def compare(session, remote, local, prompt, count, repeats):
    """Time both models in turn, for exactly `count` tokens. The first pair of runs warms them up."""
    before = session.stats().round_trips
    runs = [(timed(remote, prompt, count), timed(local, prompt, count)) for _ in range(repeats + 1)]
    trips = (session.stats().round_trips - before) / (count * len(runs))
    same = all(ours == theirs for (ours, _), (theirs, _) in runs)
    seconds = [(ours, theirs) for (_, ours), (_, theirs) in runs[1:]]
    ratios = [theirs / ours for ours, theirs in seconds]
    print(f"same tokens as NumPy:  {'yes' if same else 'no'}")
    print(f"round trips per token: {trips:.2f}")
    for label, taken in zip(("Tensorwire:", "NumPy:"), zip(*seconds)):
        print(f"{label:22} {count / statistics.median(taken):.1f} tokens/s")
    print(f"speed ratio:           {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")
    if not same:
        sys.exit("gpt2: the tokens differ from NumPy's")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The history of the city began when")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2 on the Hugging Face hub, or a folder")
    parser.add_argument("--tokens", type=positive, default=32, help="how many tokens to generate")
    parser.add_argument("--compare", action="store_true", help="check the tokens and the speed against plain NumPy")
    parser.add_argument("--repeats", type=positive, default=5, help="timed runs of each, with --compare")
    options = parser.parse_args()

    config = json.loads(model_file(options.model, "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(model_file(options.model, "tokenizer.json")))
    prompt = list(tokenizer.encode(options.prompt).ids) or [config["eos_token_id"]]
    if len(prompt) + options.tokens > config["n_positions"]:
        parser.error(f"the prompt's {len(prompt)} tokens and --tokens may add up to {config['n_positions']}")
    weights = model_file(options.model, "model.safetensors")

    with tw.connect() as session:
        remote = GPT2(config, tw.load(weights), tw, tw.nn)
        text = DecodeStream(prompt)
        print(options.prompt, end="", flush=True)
        for token in remote.generate(prompt, options.tokens):
            print(text.step(tokenizer, token) or "", end="", flush=True)  # a character may take several tokens
        print()
        if options.compare:
            local = GPT2(config, load_file(weights), np, NumpyLayers)
            print(f"\nplace:                 {session.places[0]}")
            compare(session, remote, local, prompt, options.tokens, options.repeats)


if __name__ == "__main__":
    try:
        main()
    except (tw.TensorwireError, OSError) as error:
        sys.exit(f"gpt2: {error}")
