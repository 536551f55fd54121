"""Run the benchmarks on loopback, and write their figures into docs/performance.md. Needs Linux and 12 GiB."""

import argparse
import importlib
import json
import platform
import subprocess
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests"))

import httpx
import numpy as np

import cluster
import kernels
import report
import sharing
import small_ops
import tensorwire as tw
import training
import transfers
from measuring import HERE, Setting
from peers import PEERS
from servers import serve

JOBS = {
    job.__name__: job
    for job in [
        *(small_ops.round_trip, small_ops.dependent_ops, small_ops.item_writes, small_ops.importing),
        *(transfers.bulk, transfers.over_4_gib, transfers.host_and_device),
        *(kernels.chains, kernels.matmul, kernels.freeing, training.step_time, training.far_away),
        *(sharing.fairness, cluster.principal_components),
    ]
}


def add_peers(headline: dict[str, dict[str, float]], pythons: list[str]) -> None:
    jobs = small_ops.ROUND_TRIP, small_ops.PER_OP, transfers.UP, transfers.DOWN
    for name in PEERS:
        runs = (subprocess.check_output([python, HERE / "peers.py", name]) for python in pythons)
        found = next(filter(None, map(json.loads, runs)), None)
        print(name, found or "is not installed", flush=True)
        for job, seconds in zip(jobs, found["seconds"] if found else ()):
            headline.setdefault(job, {})[f"{name} {found['version']}"] = seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", metavar="JOB", help=f"run these and write nothing: {', '.join(JOBS)}, peers")
    parser.add_argument("--place", default="cpu", type=tw.Place, help="such as gpu:0, whose baseline is local CuPy")
    parser.add_argument("--peers-python", metavar="PATH", help="a further interpreter that has peers installed")
    options = parser.parse_args()
    if unknown := set(options.only) - {*JOBS, "peers"}:
        parser.error(f"there is no job {', '.join(unknown)}")
    xp, rows, headline = np, [], {}
    if options.place.kind == "gpu":
        xp = importlib.import_module("cupy")
        xp.cuda.Device(options.place.ordinal).use()
    for name in [name for name in JOBS if name in (options.only or JOBS)]:
        with serve(places=f"{options.place},cpu") as server, tw.connect(server.url):
            device = httpx.get(f"{server.url}/v1/info", trust_env=False).json()["places"][0]["description"]
            for row in JOBS[name](Setting(server, options.place, xp, headline)):
                print(report.line(row), flush=True)
                rows.append(row)
    if "peers" in (options.only or ["peers"]):
        add_peers(headline, list(filter(None, [sys.executable, options.peers_python])))
    if not options.only:
        processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].partition("\n")[0].strip("\t :")
        machine = f"{processor or platform.machine()}, Linux, Python {platform.python_version()}, {device}."
        report.write(options.place.kind, machine, rows, headline)


if __name__ == "__main__":
    main()
