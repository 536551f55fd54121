"""A real sshd on loopback, and an `ssh` on the PATH that reads the test's configuration in place of the user's."""

import contextlib
import getpass
import os
import socket
import subprocess
from pathlib import Path

from outside import program
from sharing.members import until


def _answers(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@contextlib.contextmanager
def gpu_box(folder):
    """Gives the PATH under which the host `GPU-box` is this machine."""
    sshd, ssh, keygen = map(program, ["sshd", "ssh", "ssh-keygen"])
    for key in "host", "user", "stranger":
        subprocess.run([keygen, "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as vacant:
        port = vacant.getsockname()[1]
    with contextlib.suppress(PermissionError):
        Path("/run/sshd").mkdir(exist_ok=True)  # which it needs when it runs as root
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\nPidFile none\n"
        "StrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\nForceCommand false\n"
    )
    (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "config").write_text(
        f"Host stranger\nIdentityFile {folder}/stranger\nHost GPU-box gpu-box\nIdentityFile {folder}/user\n"
        f"ControlMaster auto\nControlPersist 60\nControlPath {folder}/shared\n"
        f"LocalForward 127.0.0.1:{port} 127.0.0.1:{port}\n"  # one of the user's own, which is taken
        f"Host *\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nBatchMode yes\nIdentityAgent none\n"
        f"UserKnownHostsFile {folder}/known_hosts\n"
    )
    (folder / "ssh").write_text(f'#!/bin/sh\nexec {ssh} -F {folder}/config "$@"\n')
    (folder / "ssh").chmod(0o755)
    with subprocess.Popen([sshd, "-D", "-f", folder / "sshd_config", "-E", folder / "log"]) as process:
        try:
            until(lambda: _answers(port))
            yield f"{folder}{os.pathsep}{os.environ['PATH']}"
        finally:
            process.kill()
