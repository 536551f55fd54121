"""What importing and installing the distribution gives."""

import site
import subprocess
import sys
import venv

from servers import ROOT, clean_environment


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment(), **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_import_loads_no_server_library():
    loaded = run(sys.executable, "-c", "import sys, tensorwire; print(*sys.modules)").split()
    assert "tensorwire" in loaded
    assert not {"fastapi", "starlette", "uvicorn", "cupy", "tensorwire_server"} & set(loaded)


def test_the_wheel_installs_elsewhere_and_runs_an_op(tmp_path):
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    python = home / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--no-deps", "--no-compile", wheel)
    # The dependencies are borrowed. A folder named in a .pth file has its own ignored, so the source tree is not.
    (packages,) = home.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    script = """if True:
        import tensorwire as tw, tensorwire_server, tensorwire_shared
        print((tw.arange(4) * 2).sum().item(), tw.__file__, tensorwire_server.__file__, tensorwire_shared.__file__)
    """
    total, *files = run(python, "-c", script, cwd=tmp_path).split()
    assert total == "12"
    assert all(file.startswith(str(packages)) for file in files)
    assert (packages / "tensorwire" / "py.typed").exists()
    assert "serve" in run(home / "bin" / "tensorwire", "--help")
