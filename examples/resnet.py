"""Classify two photographs with ResNet-18 on a Tensorwire server, and fine-tune it to tell them apart.

    pip install ".[examples,torch]"
    python examples/resnet.py --compare

It uses the server in TENSORWIRE_URL, with TENSORWIRE_TOKEN, or starts a private one. The default model is Hugging
Face's timm/resnet18.a1_in1k (Apache-2.0), a download of about 47 MB that is kept in the hub's cache. The photographs
are the two that scikit-learn ships and credits (CC BY 2.0). Only --compare imports PyTorch here.
"""

import argparse
import importlib.util
import json
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

import tensorwire as tw

MODEL = "timm/resnet18.a1_in1k"
CLASS_NAMES_FROM = "microsoft/resnet-50"  # timm's files do not name ImageNet's classes, and this one's config.json does
PHOTOS = ["china.jpg", "flower.jpg"]
BATCH, RATE = 8, 1e-4

Weights = dict[str, Any]
Batch = tuple[np.ndarray, np.ndarray]  # images and their labels


class Outcome(NamedTuple):
    probabilities: np.ndarray
    losses: list[float]
    step_seconds: float


def resnet(nn: Any, weights: Weights, images: Any, training: bool = False) -> Any:
    """The logits. `nn` is `tw.nn` or `torch.nn.functional`, which take the same arguments."""

    def conv_and_norm(x: Any, conv: str, norm: str, stride: int = 1) -> Any:
        filters = weights[f"{conv}.weight"]
        x = nn.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
        parts = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return nn.batch_norm(x, *parts, training=training)

    def block(x: Any, name: str) -> Any:
        shrinks = f"{name}.downsample.0.weight" in weights
        y = nn.relu(conv_and_norm(x, f"{name}.conv1", f"{name}.bn1", stride=2 if shrinks else 1))
        y = conv_and_norm(y, f"{name}.conv2", f"{name}.bn2")
        if shrinks:
            x = conv_and_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", stride=2)
        return nn.relu(x + y)

    x = nn.max_pool2d(nn.relu(conv_and_norm(images, "conv1", "bn1", stride=2)), 3, stride=2, padding=1)
    for layer in range(1, 5):
        x = block(block(x, f"layer{layer}.0"), f"layer{layer}.1")
    features = nn.adaptive_avg_pool2d(x, 1).reshape(len(x), -1)
    return nn.linear(features, weights["fc.weight"], weights["fc.bias"])


def new_head(weights: Weights) -> dict[str, np.ndarray]:
    """A last layer with one class for each photograph."""
    shape = len(PHOTOS), weights["fc.weight"].shape[1]
    values = np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)
    return {"fc.weight": values, "fc.bias": np.zeros(len(PHOTOS), np.float32)}


def trainable(weights: Weights) -> Weights:
    """All but batch norm's running statistics."""
    return {name: value for name, value in weights.items() if name.endswith((".weight", ".bias"))}


def train(step: Callable[[], Any], steps: int) -> tuple[list[float], float]:
    """Each step's loss, and the median seconds of a step. The first is not timed, since it traces and compiles."""
    losses, seconds = [], []
    for _ in range(steps):
        start = time.perf_counter()
        losses.append(step().item())
        seconds.append(time.perf_counter() - start)
    return losses, statistics.median(seconds[1:])


def on_tensorwire(path: Path, photos: np.ndarray, batch: Batch, steps: int) -> Outcome:
    weights = tw.load(path)
    probabilities = tw.nn.softmax(resnet(tw.nn, weights, tw.asarray(photos))).numpy()

    weights |= {name: tw.asarray(value) for name, value in new_head(weights).items()}
    params = trainable(weights)
    for param in params.values():
        param.stop_gradient = False
    optimiser = tw.optim.AdamW(params, lr=RATE)

    @tw.jit
    def step(images: tw.Tensor, labels: tw.Tensor) -> tw.Tensor:
        loss = tw.nn.cross_entropy(resnet(tw.nn, weights, images, training=True), labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss

    images, labels = map(tw.asarray, batch)
    return Outcome(probabilities, *train(lambda: step(images, labels), steps))


def on_pytorch(path: Path, photos: np.ndarray, batch: Batch, steps: int) -> Outcome:
    import torch
    from safetensors.torch import load_file
    from torch.nn import functional

    weights = load_file(path)
    probabilities = functional.softmax(resnet(functional, weights, torch.tensor(photos)), -1).numpy()

    weights |= {name: torch.tensor(value) for name, value in new_head(weights).items()}
    optimiser = torch.optim.AdamW([param.requires_grad_() for param in trainable(weights).values()], lr=RATE)
    images, labels = map(torch.tensor, batch)

    def step() -> torch.Tensor:
        loss = functional.cross_entropy(resnet(functional, weights, images, training=True), labels)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        return loss

    return Outcome(probabilities, *train(step, steps))


def model_file(model: str, name: str) -> Path:
    return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))


def read_config(model: str) -> dict[str, Any]:
    return json.loads(model_file(model, "config.json").read_text())


def class_names(model: str) -> dict[str, str]:
    """By class number. Those that are missing are shown as numbers."""
    try:
        return read_config(CLASS_NAMES_FROM if model == MODEL else model).get("id2label", {})
    except OSError:
        return {}


def normalised(pictures: list[np.ndarray], settings: dict[str, Any]) -> np.ndarray:
    """From (height, width, 3) bytes to the (N, 3, height, width) floats that the network was trained on."""
    pixels = (np.stack(pictures) / 255 - settings["mean"]) / settings["std"]
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2), np.float32)


def centre_crops(settings: dict[str, Any]) -> np.ndarray:
    side = settings["input_size"][-1]
    scaled = int(side / settings["crop_pct"])
    squares = (ImageOps.fit(Image.fromarray(load_sample_image(name)), (scaled, scaled)) for name in PHOTOS)
    start = (scaled - side) // 2
    return normalised([np.asarray(square)[start : start + side, start : start + side] for square in squares], settings)


def random_crops(settings: dict[str, Any]) -> Batch:
    """Pieces of the photographs, each labelled with the one that it came from."""
    rng, side, photos = np.random.default_rng(0), settings["input_size"][-1], list(map(load_sample_image, PHOTOS))
    labels, crops = np.arange(BATCH) % len(photos), []
    for label in labels:
        top, left = (rng.integers(length - side) for length in photos[label].shape[:2])
        crops.append(photos[label][top : top + side, left : left + side])
    return normalised(crops, settings), labels


def top_five(probabilities: np.ndarray) -> np.ndarray:
    return np.argsort(-probabilities)[..., :5]


def show_training(who: str, outcome: Outcome) -> None:
    print(f"{who + ' losses:':24} {' '.join(f'{loss:.4f}' for loss in outcome.losses)}")
    print(f"{who + ' step:':24} {outcome.step_seconds * 1000:.0f} ms")


def compare(ours: Outcome, theirs: Outcome) -> None:
    same_classes = np.array_equal(top_five(ours.probabilities), top_five(theirs.probabilities))
    same_losses = np.allclose(ours.losses, theirs.losses, rtol=0.01, atol=1e-3)
    show_training("PyTorch", theirs)
    print(f"same top five:           {'yes' if same_classes else 'no'}")
    print(f"same losses:             {'yes' if same_losses else 'no'}")
    print(f"time against PyTorch:    {ours.step_seconds / theirs.step_seconds:.2f}x")
    if not (same_classes and same_losses):
        sys.exit("resnet: the results differ from PyTorch's")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a ResNet-18 in timm's format, on the hub or in a folder")
    parser.add_argument("--steps", type=int, default=6, help="steps of fine-tuning")
    parser.add_argument("--compare", action="store_true", help="check the results and the speed against local PyTorch")
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2")
    if options.compare and not importlib.util.find_spec("torch"):
        parser.error('--compare needs PyTorch: pip install ".[torch]"')

    settings, names = read_config(options.model)["pretrained_cfg"], class_names(options.model)
    job = model_file(options.model, "model.safetensors"), centre_crops(settings), random_crops(settings), options.steps
    with tw.connect() as session:
        ours = on_tensorwire(*job)
    for photo, probabilities in zip(PHOTOS, ours.probabilities):
        print(photo)
        for number in top_five(probabilities):
            name = names.get(str(number), "").partition(",")[0]
            print(f"  {probabilities[number]:6.1%}  class {number:<3}  {name}".rstrip())
    print(f"\nplace:                   {session.places[0]}")
    show_training("Tensorwire", ours)
    if options.compare:
        # In a new process, so that PyTorch has the cores and the allocator to itself.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            compare(ours, process.submit(on_pytorch, *job).result())


if __name__ == "__main__":
    try:
        main()
    except (tw.TensorwireError, OSError) as error:
        sys.exit(f"resnet: {error}")
