"""The data folder: limits, crashes, a full disk, stored programs, and its format."""

import random
import shutil
import socket
import subprocess
import threading
import time

import httpx
import pytest

import tensorwire as tw
from laptop.homes import KIB, MIB
from released.test_stored import DATA
from servers import serve
from sharing.decoder_targets import saved_program
from sharing.members import command, refusal, until
from surviving.harness import interrupted


def blob(nbytes, value=0):
    return tw.full(nbytes - KIB, value, dtype="uint8")


def test_the_disk_limit(homes):
    user = homes.add(disk="10MiB")
    user.connect()
    for value in range(3):  # what it replaces does not count
        tw.save("a.npy", blob(6 * MIB, value), remote=True)
    with pytest.raises(OSError, match=r"b.npy on the server: it takes 5.0 MiB, and 4.0 MiB of your 10.0 MiB is free"):
        tw.save("b.npy", blob(5 * MIB), remote=True)
    assert refusal(user.http.put("/v1/files/b", content=bytes(5 * MIB))) == (507, "disk")
    assert refusal(user.http.put("/v1/programs/p", content=saved_program(800))) == (507, "disk")
    assert user.http.get("/v1/programs").json() == {"programs": []}
    assert (user.listing()["used"], user.listing()["limit"]) == ((user.folder / "files/a.npy").stat().st_size, 10 * MIB)
    user.http.delete("/v1/files/a.npy").raise_for_status()
    tw.save("b.npy", blob(9 * MIB), remote=True)


def test_an_upload_under_way_counts_and_one_that_was_cut_does_not(homes):
    user = homes.add(disk="10MiB")
    head = f"PUT /v1/files/a?upload=12345678 HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {user.token}\r\n"
    with socket.create_connection(("127.0.0.1", homes.server.port)) as sock:
        sock.sendall(f"{head}Content-Length: {8 * MIB}\r\n\r\n".encode() + bytes(7 * MIB))
        until(lambda: user.http.get("/v1/uploads/12345678").json()["received"] > 6 * MIB)
        assert refusal(user.http.put("/v1/files/b", content=bytes(5 * MIB))) == (507, "disk")
    until(lambda: user.http.put("/v1/files/b", content=bytes(5 * MIB)).is_success)
    assert user.names() == ["b", "common"] and not list(user.folder.glob("drafts/*"))


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_a_kill_at_any_moment_leaves_a_whole_file(tmp_path, victim):
    generator, drafts = random.Random(1), tmp_path / "users/default/drafts"
    for _ in range(3):
        with serve("--data-dir", tmp_path) as server:
            assert not list(drafts.glob("*"))
            session = tw.connect(server.url, lease=2)
            tw.save("x.safetensors", [blob(8 * MIB, 0)] * 2, remote=True)

            def kill(server=server):
                until(lambda: list(drafts.glob("*")))
                time.sleep(generator.random() / 50)
                (server.process if victim == "server" else server.workers()[0]).kill()

            threading.Thread(target=kill).start()
            with pytest.raises(tw.SessionLostError):
                for value in range(10_000):
                    tw.save("x.safetensors", [blob(8 * MIB, value % 256) for _ in range(2)], remote=True)
            session.end()
            if victim == "worker":
                with tw.connect(server.url):
                    tw.save("y.npy", tw.ones(1), remote=True)
                assert not list(drafts.glob("*"))
        with serve() as server, tw.connect(server.url):
            assert tw.unique_values(tw.stack(tw.load(tmp_path / "users/default/files/x.safetensors"))).size == 1


def test_ctrl_c_leaves_the_old_file(tmp_path):
    slow = "import time; from tensorwire_shared import wire; pieces = wire.pieces_of\n"
    slow += "wire.pieces_of = lambda *a: (time.sleep(0.05) or piece for piece in pieces(*a))"
    drafts = tmp_path / "users/default/drafts"
    with serve("--data-dir", tmp_path, in_workers=slow) as server, tw.connect(server.url):
        tw.save("x.npz", [tw.ones(1)], remote=True)
        with interrupted(lambda: list(drafts.glob("*"))):
            tw.save("x.npz", [tw.zeros(1) for _ in range(500)], remote=True)
        assert len(tw.load("x.npz", remote=True)) == 1 and not list(drafts.glob("*"))


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount a small disk")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("is_foreseen", [True, False])
def test_a_disk_that_fills(small_disk, is_foreseen):
    """Another program may take the room after it has been checked."""
    blind = "import shutil; real = shutil.disk_usage; shutil.disk_usage = lambda p: real(p)._replace(free=1 << 40)"
    with serve("--data-dir", small_disk, everywhere="" if is_foreseen else blind) as server, tw.connect(server.url):
        tw.save("x.npz", [blob(3 * MIB, 1)], remote=True)
        free = shutil.disk_usage(small_disk).free
        with pytest.raises(tw.DiskError, match="the disk has" if is_foreseen else "No space left"):
            tw.save("x.npz", [blob(6 * MIB, 2)], remote=True)
        for query in "", "?upload=12345678":
            assert refusal(httpx.put(f"{server.url}/v1/files/x.npz{query}", content=bytes(6 * MIB))) == (507, "disk")
        assert shutil.disk_usage(small_disk).free == free
        assert tw.all(tw.load("x.npz", remote=True)[0] == 1)
        tw.save("x.npz", [blob(4 * MIB, 3)], remote=True)


def test_stored_programs_outlast_the_worker_and_the_server(tmp_path):
    def run(server, name):
        reply = httpx.post(f"{server.url}/v1/programs/{name}/run", json={"feed": {"x": [[1, 2]]}})
        return reply.json()["outputs"]["y"]["data"] if reply.is_success else reply.status_code

    names = ["Größe", "double", "gone"]
    with serve("--data-dir", tmp_path) as server:
        for name in names:
            httpx.put(f"{server.url}/v1/programs/{name}", content=saved_program()).raise_for_status()
        assert httpx.put(f"{server.url}/v1/programs/double", content=b"damaged").is_client_error
        httpx.delete(f"{server.url}/v1/worker").raise_for_status()
        assert run(server, "double") == [[3, 5]]
        httpx.delete(f"{server.url}/v1/programs/gone").raise_for_status()
    with serve("--data-dir", tmp_path) as server:
        assert httpx.get(f"{server.url}/v1/programs").json() == {"programs": names[:2]}
        assert [run(server, name) for name in names] == [[[3, 5]], [[3, 5]], 404]


def test_a_folder_of_format_1_opens(tmp_path):
    shutil.copytree(DATA / "data-folder-1", tmp_path / "data")
    with serve("--data-dir", tmp_path / "data") as server, tw.connect(server.url):
        assert tw.load("runs/last.npy", remote=True).tolist() == [0, 1, 2]
        reply = httpx.post(f"{server.url}/v1/programs/Double/run", json={"feed": {"x": [[1, 2]]}})
        assert reply.json()["outputs"]["y"]["data"] == [[3, 5]]


def test_folders_that_a_server_does_not_take(tmp_path, homes):
    (tmp_path / "tensorwire-format").write_text("2\n")
    causes = {tmp_path: "has format '2'", homes.data: "another server", tmp_path / "tensorwire-format": "cannot use"}
    for folder, cause in causes.items():
        done = command("serve", "--port", 0, "--places", "cpu", "--data-dir", folder)
        assert done.returncode == 1 and cause in done.stderr


def test_a_save_is_on_disk_when_it_returns(tmp_path):
    spy = f"""
        import os
        def noted(call, name):
            def run(*arguments):
                with open({str(tmp_path / "calls")!r}, "a") as log:
                    print(name(*arguments), file=log)
                return call(*arguments)
            return run
        os.fsync = noted(os.fsync, lambda fd: os.readlink(f"/proc/self/fd/{{fd}}").partition("/default/")[2][:7])
        os.replace = noted(os.replace, lambda *paths: "rename")
    """
    with serve("--data-dir", tmp_path / "data", in_workers=spy) as server, tw.connect(server.url):
        tw.save("r/x.npy", tw.ones(1), remote=True)
    assert (tmp_path / "calls").read_text().split()[-4:] == ["drafts/", "files", "rename", "files/r"]
