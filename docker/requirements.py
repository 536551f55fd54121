"""Writes an image's pinned requirements, build.txt and run.txt. From the root: requirements.py FOLDER [EXTRA,...]"""

import sys
import tomllib
from pathlib import Path

EXTRAS = ("cuda12", "cuda13", "torch", "cluster")
# constraints.txt pins CUDA 13, and a package can have one pin. The toolkit's version fixes the other libraries'.
CUDA12_PINS = ["cuda-toolkit==12.9.2.0", "cupy-cuda12x==14.2.0", "nvidia-nvjitlink-cu12==12.9.86"]
# PyTorch's build for CUDA 13 fixes the versions of the other packages that it needs.
TORCH_PINS = ["cuda-bindings==13.5.1", "setuptools==84.2.1"]

folder, extras = Path(sys.argv[1]), " ".join(sys.argv[2:]).replace(",", " ").split()
if not set(extras) <= set(EXTRAS) or {"cuda12", "cuda13"} <= set(extras):
    sys.exit(f"EXTRAS takes cuda13 or cuda12, torch, and cluster; not {','.join(extras)}")

document = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))
project, pins = document["project"], Path("constraints.txt").read_text("utf-8").splitlines()
if "cuda12" in extras:
    pins = [pin for pin in pins if not pin.startswith("cuda-toolkit==")] + CUDA12_PINS
if {"cuda12", "torch"} <= set(extras):
    print("Leaving PyTorch out: the pinned release on PyPI is for CUDA 13.", file=sys.stderr)
    extras.remove("torch")
if {"cuda13", "torch"} <= set(extras):  # == would also take a local build such as 2.13.0+cpu
    pins = [pin.replace("==", "===") if pin.startswith("torch==") else pin for pin in pins] + TORCH_PINS
needs = project["dependencies"] + [need for extra in extras for need in project["optional-dependencies"][extra]]

for name, lines in {
    "pins.txt": pins,
    "build.txt": ["--constraint pins.txt", *document["build-system"]["requires"]],
    "run.txt": ["--constraint pins.txt", *needs],
}.items():
    (folder / name).write_text("\n".join(lines) + "\n", "utf-8")
