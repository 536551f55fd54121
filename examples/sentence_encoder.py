"""Export a sentence encoder, serve it, and query it with curl and with NVIDIA's Triton client.

    pip install ".[torch]" transformers "tritonclient[http]"
    python examples/sentence_encoder.py

It uses the server in TENSORWIRE_URL, with TENSORWIRE_TOKEN, or starts a private one. The default model is Hugging
Face's sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0), a download of about 90 MB that is kept in the hub's cache.
"""

import argparse
import json
import subprocess
from typing import Any

import numpy as np
import torch
import transformers
import tritonclient.http as triton

import tensorwire as tw
import tensorwire.torch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A man is playing a guitar.", "Someone performs a song on a stringed instrument.", "The market fell."]


class Encoder(torch.nn.Module):
    """The unmodified model, and then the mean over each sentence's tokens, so that a reply is one vector."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        tokens = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        total = (tokens * attention_mask[..., None]).sum(1)
        return {"embedding": torch.nn.functional.normalize(total)}


def exported(encoder: Encoder) -> tw.static.Program:
    example, sizes = torch.ones(2, 8, dtype=torch.int64), {0: "batch", 1: "length"}
    return tensorwire.torch.export(encoder, (example, example), dynamic_shapes=[sizes, sizes])


def by_curl(url: str, token: str | None, feed: dict[str, Any]) -> np.ndarray:
    body = json.dumps({"feed": {name: x.tolist() for name, x in feed.items()}})
    command = ["curl", "--silent", "--show-error", "--fail-with-body", f"{url}/v1/programs/encoder/run", "--data", body]
    header = f"Authorization: Bearer {token}" if token else ""  # not an argument, which other users could read
    reply = subprocess.run([*command, "--header", "@-"], input=header, capture_output=True, text=True, check=True)
    return np.array(json.loads(reply.stdout)["outputs"]["embedding"]["data"])


def by_triton(url: str, token: str | None, feed: dict[str, Any]) -> np.ndarray:
    scheme, _, address = url.partition("://")
    inputs = [
        triton.InferInput(name, list(x.shape), "INT64").set_data_from_numpy(x.numpy()) for name, x in feed.items()
    ]
    with triton.InferenceServerClient(address, ssl=scheme == "https") as client:
        reply = client.infer("encoder", inputs, headers={"Authorization": f"Bearer {token}"} if token else None)
        return reply.as_numpy("embedding")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    options = parser.parse_args()
    encoder = Encoder(transformers.AutoModel.from_pretrained(options.model)).eval()
    tokenize = transformers.AutoTokenizer.from_pretrained(options.model)
    feed = dict(tokenize(options.sentences, padding=True, return_tensors="pt", return_token_type_ids=False))
    with torch.no_grad():
        expected = encoder(**feed)["embedding"].numpy()

    with tw.connect() as session:
        tw.static.serve("encoder", exported(encoder), shared=True, batch="batch")
        for name, query in ("curl", by_curl), ("Triton's client", by_triton):
            found = query(session.endpoint.url, session.endpoint.token, feed)
            print(f"{name}: {found.shape}, within {np.abs(found - expected).max():.1e} of PyTorch")
    for sentence, likeness in zip(options.sentences, found @ found[0]):
        print(f"{likeness:5.2f}  {sentence}")


if __name__ == "__main__":
    main()
