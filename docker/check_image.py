"""Runs a built image as compose.yaml would, but in a chroot and on loopback. test-image.sh calls it."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil
import yaml

import tensorwire as tw
from tensorwire_server import users_file

PROFILE, WORK, BUILDAH = sys.argv[1], Path(sys.argv[2]), sys.argv[3:]
SERVICES = yaml.safe_load((WORK / f"{PROFILE}.yaml").read_text())["services"]
CONFIG = Path(tempfile.mkdtemp(dir=WORK))
TOKEN = os.urandom(16).hex()
PATIENCE = 120

CUDA_WITHOUT_A_GPU = """
import os, pathlib, cupy
from cuda.pathfinder import load_nvidia_dynamic_lib
for name in "cudart nvrtc cublas cufft curand cusolver cusparse".split():
    load_nvidia_dynamic_lib(name)
nvrtc = cupy.cuda.nvrtc
source = '#include <cuda_fp16.h>\\nextern "C" __global__ void k(half* x) { *x = __float2half(1); }'
program = nvrtc.createProgram(source, "k.cu", [], [])
nvrtc.compileProgram(program, ["-arch=sm_90", *cupy._core.core.assemble_cupy_compiler_options(())])
cache = pathlib.Path(os.environ["CUPY_CACHE_DIR"])
cache.mkdir(exist_ok=True)
assert (cache / "k.cubin").write_bytes(nvrtc.getCUBIN(program))
"""

ATEN_WITHOUT_A_GPU = """
import cupy, torch
from tensorwire_server.backends.cuda import bridge
assert not (problem := bridge.mismatch(cupy.cuda.get_local_runtime_version())), problem
assert torch.backends.cudnn.is_available() and "sm_90" in torch._C._cuda_getArchFlags()
"""


def buildah(*words: str) -> str:
    return subprocess.check_output([*BUILDAH, *words], text=True).strip()


IMAGE = json.loads(buildah("inspect", "--type", "image", PROFILE))["Docker"]["config"]
CONTAINER = buildah("from", "--pull-never", PROFILE)
SERVE, HEALTH = IMAGE["Entrypoint"] + IMAGE["Cmd"], IMAGE["Healthcheck"]["Test"][1:]


def inside(service: str, command: list[str], variables: dict[str, str]) -> list[str]:
    """The words that run a command with a service's variables and folder."""
    settings = SERVICES[service]
    flags = [f"--env={name}={value}" for name, value in (settings.get("environment", {}) | variables).items()]
    if folder := settings.get("working_dir"):
        flags += ["--volume", f"{CONFIG}:{folder}:ro", "--workingdir", folder]
    return [*BUILDAH, "run", *flags, CONTAINER, "--", *command]


def run(service: str, command: list[str], **variables: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        inside(service, command, variables), input="", capture_output=True, text=True, timeout=PATIENCE
    )


def passed(what: str, holds: object = True, evidence: object = "") -> None:
    if not holds:
        sys.exit(f"test-image: it is not true that {what}\n{evidence}")
    print(f"   {what}", flush=True)


class Running:
    def __init__(self, runner: subprocess.Popen[bytes], output: Path) -> None:
        self.runner, self.output = runner, output

    def until(self, condition: Callable[[], Any]) -> Any:
        deadline = time.monotonic() + PATIENCE
        while not (result := condition()):
            if self.runner.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"test-image: it did not start: {self.output.read_text()}")
            time.sleep(0.2)
        return result

    def prints(self, pattern: str) -> str:
        return str(self.until(lambda: re.search(pattern, self.output.read_text()))[1])

    def first(self) -> psutil.Process:
        """The process under buildah's own, which an engine would signal."""
        children = psutil.Process(self.runner.pid).children(recursive=True)
        return next(child for child in children if "buildah" not in child.cmdline()[0])


@contextlib.contextmanager
def started(service: str, command: list[str], **variables: str) -> Iterator[Running]:
    with tempfile.NamedTemporaryFile(dir=WORK) as output:
        words = inside(service, command, variables)
        runner = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            yield Running(runner, Path(output.name))
        finally:
            if runner.poll() is None:
                for process in reversed(psutil.Process(runner.pid).children(recursive=True)):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                runner.kill()
                runner.wait()


@contextlib.contextmanager
def serving(**variables: str) -> Iterator[str]:
    with started(PROFILE, SERVE, TENSORWIRE_HOST="127.0.0.1", TENSORWIRE_PORT="0", **variables) as server:
        url = server.prints(r"is serving .* at (http\S+)\n")
        port = url.rpartition(":")[2]
        passed("it is not root", server.first().uids().effective != 0)
        passed("the health check passes", run(PROFILE, HEALTH, TENSORWIRE_PORT=port).returncode == 0)
        yield url
        server.first().terminate()
        passed("SIGTERM ends it with 0", server.runner.wait(PATIENCE) == 0, server.output.read_text())
        passed("the health check then fails", run(PROFILE, HEALTH, TENSORWIRE_PORT=port).returncode != 0)


def check_sum(url: str, token: str, place: str = "cpu") -> None:
    with tw.connect(url, token):
        x = tw.asarray(np.arange(1000.0), device=place)
        passed(f"it computes on {place}", float(x @ x) == 332_833_500)


def check_cpu() -> None:
    with serving(TENSORWIRE_TOKEN=TOKEN) as url:
        variables = os.environ | {"TENSORWIRE_URL": url, "TENSORWIRE_TOKEN": TOKEN}
        passed("the demo runs", subprocess.run([sys.executable, "examples/demo.py"], env=variables).returncode == 0)
        pages = "/", "/docs", "/static/status.js", "/static/swagger-ui-bundle.js"
        passed("it has the pages", all(httpx.get(url + page, trust_env=False).is_success for page in pages))
        # The port is taken, so even a server that failed to refuse could not listen.
        refusal = run(PROFILE, SERVE, TENSORWIRE_PORT=url.rpartition(":")[2])
        passed("it refuses to start with no token", "TENSORWIRE_TOKEN" in refusal.stderr, refusal)

    (CONFIG / "token").write_text(TOKEN + "\n")
    user_token = users_file.add(CONFIG / "users.toml", "vision", [], False)
    for variable, name, token in (
        ("TENSORWIRE_TOKEN_FILE", "token", TOKEN),
        ("TENSORWIRE_USERS", "users.toml", user_token),
    ):
        (CONFIG / name).chmod(0o644)
        with serving(**{variable: name}) as url:
            passed(f"it starts with {variable}={name}")
            check_sum(url, token)


def check_gpu() -> None:
    result = run(PROFILE, ["python", "-c", CUDA_WITHOUT_A_GPU])
    passed("CUDA's libraries load, and a kernel compiles into the cache", result.returncode == 0, result.stderr)
    result = run(PROFILE, ["python", "-c", ATEN_WITHOUT_A_GPU])
    passed("PyTorch loads beside CuPy, with cuDNN and for the same CUDA", result.returncode == 0, result.stderr)
    with serving(TENSORWIRE_TOKEN=TOKEN) as url:
        check_sum(url, TOKEN)
        info = httpx.get(f"{url}/v1/info", headers={"authorization": f"Bearer {TOKEN}"}, trust_env=False).json()
        passed("it has ATen", all("aten" in place["kernels"] for place in info["places"]), info)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def check_cluster() -> None:
    port, http_port = free_port(), free_port()

    def local(words: list[str]) -> list[str]:
        return [
            w.replace("//scheduler", "//127.0.0.1").replace("8786", str(port)).replace("8787", str(http_port))
            for w in words
        ]

    def start(service: str, http_port: int) -> Running:
        loopback = ["--host", "127.0.0.1", "--dashboard-address", f"127.0.0.1:{http_port}"]
        return stack.enter_context(started(service, local(SERVICES[service]["entrypoint"]) + loopback))

    with contextlib.ExitStack() as stack:
        health = local(SERVICES["scheduler"]["healthcheck"]["test"][1:])
        start("scheduler", http_port).until(lambda: run("scheduler", health).returncode == 0)
        for _ in range(SERVICES["worker"]["deploy"]["replicas"]):
            start("worker", 0).prints("(Registered to)")
        passed("the scheduler is healthy, and its workers join")
        (address,) = local([SERVICES[PROFILE]["environment"]["TENSORWIRE_DASK"]])
        with serving(TENSORWIRE_TOKEN=TOKEN, TENSORWIRE_DASK=address) as url:
            check_sum(url, TOKEN, "cluster")


CONFIG.chmod(0o755)
{"cpu": check_cpu, "gpu": check_gpu, "cluster": check_cluster}[PROFILE]()
