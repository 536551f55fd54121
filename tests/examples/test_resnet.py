"""examples/resnet.py, against a ResNet-18 built from PyTorch's modules: a narrow random one, and the real weights."""

import json
import re
import runpy
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torch import nn

from servers import ROOT, clean_environment

SCRIPT = ROOT / "examples" / "resnet.py"
EXAMPLE = runpy.run_path(SCRIPT)  # for its inputs
SETTINGS = {"input_size": [3, 64, 64], "crop_pct": 0.9, "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.25, 0.3]}
WIDTH, CLASSES, STEPS = 8, 20, 4
PALACE, DAISY = 698, 985  # in ImageNet


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        shortcut = [nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def network(width, classes):
    parts = OrderedDict(conv1=nn.Conv2d(3, width, 7, 2, 3, bias=False), bn1=nn.BatchNorm2d(width))
    parts.update(act=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1))
    for n, (inputs, outputs) in enumerate([(1, 1), (1, 2), (2, 4), (4, 8)], 1):
        parts[f"layer{n}"] = nn.Sequential(Block(inputs * width, outputs * width), Block(*[outputs * width] * 2))
    parts.update(mean=nn.AdaptiveAvgPool2d(1), flat=nn.Flatten(), fc=nn.Linear(8 * width, classes))
    return nn.Sequential(parts)


def top_five(model, settings):
    with torch.no_grad():
        return model.eval()(torch.tensor(EXAMPLE["centre_crops"](settings))).softmax(1).topk(5)


def fine_tune(model):
    head = EXAMPLE["new_head"](model.state_dict())
    model.fc.weight, model.fc.bias = (nn.Parameter(torch.tensor(head[f"fc.{part}"])) for part in ("weight", "bias"))
    images, labels = map(torch.tensor, EXAMPLE["random_crops"](SETTINGS))
    optimiser = torch.optim.AdamW(model.train().parameters(), lr=EXAMPLE["RATE"])
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = nn.CrossEntropyLoss()(model(images), labels)
        loss.backward()
        optimiser.step()
        yield loss.item()


@pytest.fixture
def resnet(server):
    def run(*flags):
        command = [sys.executable, SCRIPT, *map(str, flags)]
        environment = clean_environment(TENSORWIRE_URL=server.url, HF_HUB_OFFLINE="1")
        return subprocess.run(command, capture_output=True, text=True, env=environment)

    return run


def check_classes(run, expected):
    """Returns the names that were printed."""
    assert run.returncode == 0, run.stderr
    shares, numbers, names = zip(*re.findall(r"([\d.]+)%  class (\d+) *(.*)", run.stdout))
    assert list(map(int, numbers)) == expected.indices.flatten().tolist()
    np.testing.assert_allclose(np.array(shares, float), 100 * expected.values.flatten(), atol=0.2)
    return list(names)


def report(run):
    lines = run.stdout.partition("\n\n")[2].splitlines()
    return {name: value.strip() for name, value in (line.split(":", 1) for line in lines)}


def test_it_gives_pytorchs_top_five_and_its_loss_falls_as_pytorchs_does(resnet, tmp_path, place):
    torch.manual_seed(0)
    model = network(WIDTH, CLASSES)
    for _ in range(20):  # so that the running statistics matter
        model(torch.tensor(EXAMPLE["random_crops"](SETTINGS)[0]))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    names = {n: f"thing {n}, also called otherwise" for n in range(CLASSES)}
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": SETTINGS, "id2label": names}))
    expected = top_five(model, SETTINGS)
    assert not torch.equal(*expected.indices), "a model that ignores its input would hide a broken layer"

    run = resnet("--model", tmp_path, "--steps", STEPS, "--compare")
    assert check_classes(run, expected) == [f"thing {n}" for n in expected.indices.flatten().tolist()]
    found = report(run)
    losses = np.array(found["Tensorwire losses"].split(), float)
    np.testing.assert_allclose(losses, list(fine_tune(model)), rtol=0.01)
    assert losses[-1] < 0.9 * losses[0]
    assert (found["place"], found["same top five"], found["same losses"]) == (place, "yes", "yes")


def test_the_real_weights_give_pytorchs_top_five(resnet):
    try:
        config, weights = (hf_hub_download(EXAMPLE["MODEL"], name) for name in ("config.json", "model.safetensors"))
    except OSError as error:
        pytest.skip(f"needs {EXAMPLE['MODEL']} from the Hugging Face hub: {error}")
    model = network(64, 1000)
    model.load_state_dict(load_file(weights))
    with open(config) as file:
        expected = top_five(model, json.load(file)["pretrained_cfg"])
    assert PALACE in expected.indices[0] and DAISY in expected.indices[1]

    run = resnet("--steps", 2)
    check_classes(run, expected)
    first, second = map(float, report(run)["Tensorwire losses"].split())
    assert second < first


def test_it_refuses_too_few_steps_to_time(resnet):
    run = resnet("--steps", 1)
    assert run.returncode == 2
    assert "at least 2" in run.stderr
