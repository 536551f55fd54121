"""Run the benchmarks of docs/performance.md on loopback. Needs Linux, and 12 GiB for the whole run."""

import argparse
import importlib.metadata
import json
import platform
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import httpx
import numpy as np

import cluster
import laptop_link
import large_ops
import neighbours
import processes
import report
import reservations
import sharing
import small_ops
import tensorwire as tw
import training
import transfers
from contests import CONTESTS, Arena
from measuring import HERE, Row, Setting
from peers import PEERS
from servers import serve

# Each of these gets a new server, with this process as its client.
KERNEL_JOBS = [
    large_ops.distances_memory,
    large_ops.first_call,
    large_ops.matmul,
    large_ops.freeing,
    transfers.host_and_device,
]
SERVICE_JOBS = [
    *(small_ops.round_trip, small_ops.dependent_ops, small_ops.item_writes, small_ops.importing),
    *(transfers.bulk, transfers.over_4_gib, training.step_time, training.far_away),
    *(sharing.fairness, reservations.reservations, cluster.principal_components),
    *(neighbours.quiet_user, processes.private_start, processes.kills, processes.many_users),
]
# These load PyTorch, whose threads would disturb the others, so they come last and their module is imported only then.
TORCH_JOBS = dict.fromkeys(
    ["torch_small_ops", "torch_generation", "torch_training", "torch_far_away"], "pytorch_device"
)
NUMPY_JOBS = dict.fromkeys(
    ["numpy_programs", "numpy_kernels", "numpy_under_jit", "per_example_gradients"], "numpy_namespace"
)
LATE_JOBS = {**TORCH_JOBS, **NUMPY_JOBS, "served_encoder": "served_encoder"}  # each with its module
JOBS = {job.__name__: job for job in KERNEL_JOBS + SERVICE_JOBS + laptop_link.JOBS}
GROUPS = {
    "kernels": [*CONTESTS, *(job.__name__ for job in KERNEL_JOBS)],
    "service": [*(job.__name__ for job in SERVICE_JOBS), "peers"],
    "pytorch": list(TORCH_JOBS),
    "numpy": list(NUMPY_JOBS),
    "serving": ["served_encoder"],
    "laptop": [job.__name__ for job in laptop_link.JOBS],
}


def add_peers(headline: dict[str, dict[str, float]], pythons: list[str]) -> None:
    jobs = small_ops.ROUND_TRIP, small_ops.PER_OP, transfers.UP, transfers.DOWN
    for name in PEERS:
        runs = (subprocess.check_output([python, HERE / "peers.py", name]) for python in pythons)
        found = next(filter(None, map(json.loads, runs)), None)
        print(name, found or "is not installed", flush=True)
        for job, seconds in zip(jobs, found["seconds"] if found else ()):
            headline.setdefault(job, {})[f"{name} {found['version']}"] = seconds


def run_job(name: str, place: tw.Place, headline: dict[str, dict[str, float]], pythons: list[str]) -> Iterator[Row]:
    xp, job = np, JOBS.get(name) or getattr(importlib.import_module(LATE_JOBS[name]), name)
    if place.kind == "gpu":
        xp = importlib.import_module("cupy")
        xp.cuda.Device(place.ordinal).use()
    with serve(places=f"{place},cpu") as server, tw.connect(server.url):
        yield from job(Setting(server, place, xp, headline, pythons))


def machine(place: tw.Place, *packages: str) -> str:
    with serve(places=place) as server:
        device = httpx.get(f"{server.url}/v1/info", trust_env=False).json()["places"][0]["description"]
    processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
    versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
    return (
        ", ".join([processor or platform.machine(), "Linux", f"Python {platform.python_version()}", *versions, device])
        + "."
    )


def shown(rows: Iterable[Any]) -> Iterator[Any]:
    for row in rows:
        print(report.line(row), flush=True)
        yield row


def parse() -> argparse.Namespace:
    groups = " ".join(f"The group {group} is: {', '.join(names)}." for group, names in GROUPS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=groups)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="jobs, or groups of them; by default, all")
    parser.add_argument("--place", default="cpu", type=tw.Place, help="such as gpu:0")
    parser.add_argument("--repeats", default=7, type=int, help="turns for each side, against PyTorch and JAX")
    parser.add_argument("--no-plain", action="store_true", help="leave out the server that has --kernels plain")
    parser.add_argument("--write", action="store_true", help="rewrite the docs' tables for each group that ran whole")
    parser.add_argument("--peers-python", metavar="PATH", help="a further interpreter that has peers installed")
    options = parser.parse_args()
    options.jobs = {job for name in options.jobs or GROUPS for job in GROUPS.get(name, [name])}
    if unknown := options.jobs.difference(*GROUPS.values()):
        parser.error(f"there is no job {', '.join(unknown)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    return options


def main() -> None:
    options = parse()
    place, headline, pythons = options.place, {}, list(filter(None, [sys.executable, options.peers_python]))
    chosen = {group: [name for name in names if name in options.jobs] for group, names in GROUPS.items()}

    def rows_of(group: str) -> list[Row]:
        names = [name for name in chosen[group] if name in (*JOBS, *LATE_JOBS)]
        return [row for name in names for row in shown(run_job(name, place, headline, pythons))]

    with Arena(str(place), options.repeats, not options.no_plain) as arena:
        rows = [row for name in chosen["kernels"] if name in CONTESTS for row in shown(arena.run(CONTESTS[name]))]
    rows += rows_of("kernels")
    if options.write and chosen["kernels"] == GROUPS["kernels"]:
        packages = ["torch"] if place.kind == "gpu" else ["torch", "jax"]
        report.write_kernels(place.kind, machine(place, *packages), rows)
    rows = rows_of("service")
    if "peers" in options.jobs:
        add_peers(headline, pythons)
    if options.write and chosen["service"] == GROUPS["service"]:
        report.write_service(place.kind, machine(place), rows, headline)
    for group in "numpy", "pytorch", "serving", "laptop":
        rows = rows_of(group)
        if options.write and chosen[group] == GROUPS[group] and (place.kind == "cpu" or group == "pytorch"):
            packages = "torch", "jax" if group == "numpy" else "transformers"
            report.write_rows(f"{place.kind} {group}", machine(place, *packages), rows)


if __name__ == "__main__":
    main()
