"""What importing and installing the distribution gives."""

import importlib.metadata
import site
import subprocess
import sys
import tomllib
import venv

import numpy as np
from packaging.requirements import Requirement

from servers import ROOT, clean_environment, serve


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment(), **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_import_loads_no_server_library():
    loaded = run(sys.executable, "-c", "import sys, tensorwire; print(*sys.modules)").split()
    assert "tensorwire" in loaded
    assert not {"fastapi", "starlette", "uvicorn", "cupy", "tensorwire_server", "tensorwire.numpy"} & set(loaded)


def installed(project, tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=project)
    (wheel,) = tmp_path.glob("*.whl")
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps", "--no-compile", wheel)
    # The dependencies are borrowed. A folder named in a .pth file has its own ignored, so the source tree is not.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return home, python, packages


def test_the_wheel_installs_elsewhere_and_runs_an_op(tmp_path):
    home, python, packages = installed(ROOT, tmp_path)
    script = """if True:
        import tensorwire as tw, tensorwire_server, tensorwire_shared
        print((tw.arange(4) * 2).sum().item(), tw.__file__, tensorwire_server.__file__, tensorwire_shared.__file__)
    """
    total, *files = run(python, "-c", script, cwd=tmp_path).split()
    assert total == "12"
    assert all(file.startswith(str(packages)) for file in files)
    assert (packages / "tensorwire" / "py.typed").exists()
    assert "serve" in run(home / "bin" / "tensorwire", "--help")


def test_the_light_install_needs_only_what_it_declares(tmp_path):
    home, python, packages = installed(ROOT / "client", tmp_path)
    wanted, found = tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]["dependencies"], set()
    assert set(wanted) < set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    for need in map(Requirement, wanted):  # which grows meanwhile
        if need.name not in found and (need.marker is None or need.marker.evaluate({"extra": ""})):
            found.add(need.name)
            distribution = importlib.metadata.distribution(need.name)
            wanted += distribution.requires or ()
            for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                (packages / top).symlink_to(distribution.locate_file(top))
    (packages / "borrowed.pth").unlink()
    script = """if True:
        import sys, tensorwire as tw
        try:
            tw.connect()
        except tw.UnavailableError as error:
            print(error)
        tw.connect(sys.argv[1])
        tw.save("x.npy", tw.jit(lambda x: tw.nn.relu(x) * 2)(tw.arange(4.0)), remote=True)
    """
    with serve("--data-dir", tmp_path / "data") as server:
        assert "this install has only the client" in run(python, "-c", script, server.url, cwd=tmp_path)
        run(home / "bin/tensorwire", "files", "get", "x.npy", "--url", server.url, cwd=tmp_path)
    assert np.load(tmp_path / "x.npy").tolist() == [0, 2, 4, 6]


def test_the_client_and_the_commands_need_nothing_that_windows_lacks(tmp_path):
    script = """if True:
        import os, select, signal, socket, subprocess, sys, httpcore, httpx, numpy, typer
        sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pwd", "grp"]))
        lacking = {os: "fork register_at_fork sched_yield", select: "poll", socket: "AF_UNIX", signal: "SIGKILL"}
        for module, names in lacking.items():
            for name in names.split():
                delattr(module, name)
        import tensorwire as tw
        from tensorwire_server.cli import main
        url = sys.argv[1]
        with tw.connect(url):
            tw.save("x.npy", tw.asarray(numpy.ones(1 << 18)))
        for arguments in ["status", url], ["files", "put", "x.npy", "--url", url], ["serve"]:
            sys.argv[1:], os.name = arguments, "nt" if arguments == ["serve"] else "posix"
            try:
                main()
            except SystemExit as ended:
                print(ended.code)
        try:
            tw.connect()
        except tw.UnavailableError as error:
            print(error)
    """
    with serve("--data-dir", tmp_path / "data") as server:
        printed = run(sys.executable, "-c", script, server.url, cwd=tmp_path)
    for part in "PLACE", "put x.npy", "on Windows, run it in WSL", "does not run on Windows":
        assert part in printed
