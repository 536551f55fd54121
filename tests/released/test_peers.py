"""The first release's client works with today's server, and today's client with its server."""

import io
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import tensorwire as tw
from laptop.homes import MIB, noise
from relay import DOWN, UP, Relay
from servers import ROOT, clean_environment, serve

RELEASE = "798bcf6"


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The variables under which Python imports that release."""
    archive = subprocess.run(["git", "archive", RELEASE, "client", "server", "shared"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("needs the repository's history")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return {"PYTHONPATH": os.pathsep.join(str(folder / package) for package in ("client", "server", "shared"))}


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_its_client(released, transport, tmp_path):
    script = f"""if True:
        import numpy as np, tensorwire as tw
        assert not hasattr(tw, "DiskError")
        tw.connect(transport={transport!r})
        data = np.arange(1 << 19)
        x = tw.asarray(data)
        x += 1
        tw.publish("x", x)
        assert np.array_equal(tw.jit(lambda x: x * 2)(tw.lookup("x")).numpy(), 2 * data + 2)
    """
    with serve("--data-dir", tmp_path) as server, Relay(server.port) as relay:
        relay.cut_after(MIB, 3 * MIB, 6 * MIB)
        environment = clean_environment(TENSORWIRE_URL=relay.url, **released)
        done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
        assert (done.returncode, relay.cuts) == (0, 3), done.stderr


@pytest.mark.parametrize("transport", ["stream", "http"])
def test_its_server(released, transport, tmp_path):
    arrays = {"a": noise(2 * MIB), "b": noise(MIB, 1), "c": noise(10, 2)}
    np.savez(tmp_path / "x.npz", **arrays)
    with serve(env=released) as server, Relay(server.port, delay=0.003) as relay:
        with pytest.warns(RuntimeWarning, match="too old to take a lease"):
            session = tw.connect(relay.url, transport=transport, lease=3600)
        with session:
            relay.cut_after(MIB, 2 * MIB, direction=UP)
            loaded = tw.load(tmp_path / "x.npz") | {"d": tw.asarray(arrays["a"])}
            relay.cut_after(MIB, 2 * MIB, direction=DOWN)
            assert all(map(np.array_equal, tw.to_numpy(loaded).values(), [*arrays.values(), arrays["a"]]))
            assert relay.cuts == 4
            with pytest.raises(tw.UnsupportedError, match="upgrade it"):
                tw.load("x.npy", remote=True)
