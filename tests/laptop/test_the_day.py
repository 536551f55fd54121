"""docs/laptop.md, run as it is written: through ssh, across a sleep and a restart of the server."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import safetensors.numpy

from laptop.sshd import gpu_box
from servers import ROOT, clean_environment, serve
from sharing.members import until
from surviving.harness import status
from test_doc_examples import blocks

PAGE = (ROOT / "docs/laptop.md").read_text()


@pytest.mark.timeout(300)
def test_the_day(tmp_path):
    data, laptop = tmp_path / "data", tmp_path / "laptop"
    (data / "common").mkdir(parents=True)
    laptop.mkdir()
    rng = np.random.default_rng(0)
    safetensors.numpy.save_file({"w": np.zeros((64, 10), "float32")}, data / "common/start.safetensors")
    np.savez(laptop / "digits.npz", images=rng.random((1200, 64), "float32"), labels=rng.integers(0, 10, 1200))
    _, put, fetch = (code for _, code in blocks(PAGE, "sh"))
    day, morning = (code for _, code in blocks(PAGE, "python no-run"))
    flags = "--data-dir", data, "--lease", 1
    with gpu_box(tmp_path) as path:
        with serve(*flags) as server:
            url = f"ssh://gpu-box?port={server.port}"
            environment = clean_environment(PATH=os.path.dirname(sys.executable) + os.pathsep + path)

            def shell(script):
                command = ["bash", "-euc", script.replace("ssh://gpu-box", f"'{url}'")]
                done = subprocess.run(
                    command, env=environment | {"TENSORWIRE_URL": url}, cwd=laptop, capture_output=True
                )
                assert done.returncode == 0, done.stderr

            shell(put)
            pause = "\nprint('paused', flush=True); input()\n"
            script = day.replace("ssh://gpu-box", url) + pause + "assert w.shape == w.numpy().shape" + pause + morning
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            client = subprocess.Popen([sys.executable, "-c", script], env=environment, cwd=laptop, **pipes)
            assert "paused\n" in iter(client.stdout.readline, "")
            client.send_signal(signal.SIGSTOP)  # for longer than the server's own lease
            until(lambda: [row for row in status(server)["sessions"] if row["state"] == "disconnected"])
            time.sleep(1.5)
            client.send_signal(signal.SIGCONT)
            print(file=client.stdin, flush=True)
            assert "paused\n" in iter(client.stdout.readline, "")
        with serve(*flags, port=server.port):
            printed, _ = client.communicate("\n")
            assert (client.returncode, printed.split()[:2]) == (0, ["step", "200"])
            shell(fetch)
    assert safetensors.numpy.load_file(laptop / "last.safetensors")["w"].any()
