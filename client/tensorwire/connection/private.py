"""A server process of this process's own. It exits when its standard input closes, so it cannot outlive us."""

import importlib.util
import os
import secrets
import subprocess
import sys

from tensorwire_shared.errors import UnavailableError

_NOT_INHERITED = {f"TENSORWIRE_{name}" for name in ("USERS", "TOKEN_FILE", "TLS_CERT", "TLS_KEY", "LEASE", "MAX_LEASE")}


class PrivateServer:
    def __init__(self) -> None:
        if os.name != "posix" or importlib.util.find_spec("tensorwire_server") is None:
            why = "this install has only the client" if os.name == "posix" else "one does not run on Windows"
            raise UnavailableError(
                f"no server was named, and {why}; set TENSORWIRE_URL, or call tw.connect with a URL such as ssh://gpu-box"
            )
        self.token = secrets.token_urlsafe()  # other users of this machine can reach loopback too
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        # The lease is long because a laptop sleeps and a debugger pauses, and the pipe already ends it.
        options = ["--host", "127.0.0.1", "--port", "0", "--lease", "1e9", "--with-parent"]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tensorwire_server", "serve", *options],
            env={**environment, "TENSORWIRE_TOKEN": self.token},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for the client
        )
        assert self._process.stdout is not None
        with self._process.stdout as output:
            line = output.readline()
        if "http://" not in line:
            self.stop()
            raise UnavailableError("the private server did not start; it printed the reason to standard error")
        self.url = line.split()[-1]

    def exited(self) -> bool:
        return self._process.poll() is not None

    def let_go(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()

    def stop(self) -> None:
        self.let_go()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
