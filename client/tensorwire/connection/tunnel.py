"""The system's ssh, forwarding a port of this machine's loopback to a server on another machine's."""

import re
import shutil
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tensorwire_shared.addresses import DEFAULT_PORT
from tensorwire_shared.errors import InvalidArgumentError, UnavailableError

_READY = "tensorwire-tunnel-is-up"
# The rest is the user's own configuration. ssh runs LocalCommand once its forwards are set up. A shared connection
# would keep the forward after we end, and one of the user's own forwards may well be taken by another of their logins.
_OPTIONS = {
    "PermitLocalCommand": "yes",
    "LocalCommand": f"echo {_READY}",
    "ControlPath": "none",
    "ClearAllForwardings": "no",
    "ExitOnForwardFailure": "no",
    "RemoteCommand": "none",
    "ServerAliveInterval": "5",
    "ServerAliveCountMax": "3",
}
_LONGEST_PAUSE = 3.0
_REFUSED_PAUSE = 60.0  # a host may ban an address whose logins keep failing


def is_ssh(url: object) -> bool:
    return str(url).strip().lower().startswith("ssh://")


def _parse(url: str) -> tuple[list[str], int]:
    """ssh's arguments for the host, and the server's port there."""
    try:
        parts = urlsplit(url)
        # Not `hostname`, which is in lower case: an alias in ssh's configuration is matched by its case.
        host = re.sub(r":\d*$", "", parts.netloc.rpartition("@")[2]).strip("[]")
        user, port = unquote(parts.username or ""), parts.port
        query = re.fullmatch(r"(?:port=(\d{1,5}))?", parts.query)
        is_plain = re.fullmatch(r"\w[\w.:%+-]*|:[\w.:%]+", host) and re.fullmatch(r"(\w[\w.@\\-]*)?", user)
        if (
            query
            and is_plain
            and parts.password is None
            and parts.path in ("", "/")
            and int(query[1] or 1) in range(1, 1 << 16)
        ):
            options = [*(["-l", user] if user else []), *(["-p", str(port)] if port else [])]
            return [*options, "--", host], int(query[1] or DEFAULT_PORT)
    except ValueError:
        pass
    raise InvalidArgumentError("the URL must look like ssh://gpu-box, or in full ssh://user@gpu-box:22?port=7470")


class Tunnel:
    """It is up when it has been made, and is started again whenever ssh ends, on the same port."""

    def __init__(self, url: str) -> None:
        self.name = url.strip()
        destination, self._far_port = _parse(self.name)
        if (ssh := shutil.which("ssh")) is None:
            raise UnavailableError(f"cannot reach {self.name}: there is no ssh on the PATH; install OpenSSH's client")
        with socket.create_server(("127.0.0.1", 0)) as vacant:
            self._port = vacant.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}"
        forward = f"127.0.0.1:{self._port}:127.0.0.1:{self._far_port}"
        options = [f"-o{name}={value}" for name, value in _OPTIONS.items()]
        keeper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py"))]
        self._command = [*keeper, ssh, "-N", "-T", "-L", forward, *options, *destination]
        self._said: deque[str] = deque(maxlen=20)
        self._failure = ""  # why the last ssh ended, until another is up
        self._stopped = False
        self._process: subprocess.Popen[str] | None = None
        try:
            if not self._start():
                raise UnavailableError(f"cannot reach {self.name}: {self._failure}")
        except BaseException:
            self.stop()
            raise
        threading.Thread(target=self._keep_up, name="tensorwire-ssh", daemon=True).start()

    def trouble(self) -> str:
        time.sleep(0 if self._failure else 0.02)  # ssh closes a connection that it cannot forward, and then says why
        if self._said and "open failed" in (last := self._said[-1]):
            self._said.clear()
            return f"nothing answers on that machine's 127.0.0.1:{self._far_port} (ssh: {last})"
        return self._failure

    def stop(self) -> None:
        """In a forked child this only lets go, since the parent's copy of the pipe is still open."""
        self._stopped = True
        if self._process is not None and self._process.stdin is not None:
            self._process.stdin.close()

    def _start(self) -> bool:
        pipe, said = subprocess.PIPE, deque[str](maxlen=20)
        self._process = process = subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, stderr=pipe, text=True, errors="replace"
        )
        assert process.stdout is not None
        self._said, self._listener = said, threading.Thread(target=self._listen, args=(process, said), daemon=True)
        self._listener.start()
        with process.stdout:
            is_up = any(_READY in line for line in process.stdout)
        if is_up and not self._stopped:
            said.clear()  # of banners and warnings
            self._failure = ""
            return True
        self._end(process)
        return False

    def _listen(self, process: "subprocess.Popen[str]", said: deque[str]) -> None:
        assert process.stderr is not None and process.stdin is not None
        with process.stderr:
            for line in process.stderr:
                if text := "".join(filter(str.isprintable, line)).strip("@ "):
                    said.append(text)
                if f"cannot listen to port: {self._port}" in line:
                    process.stdin.close()

    def _end(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdin is not None
        if self._stopped:
            process.stdin.close()
        status = process.wait()
        process.stdin.close()
        self._listener.join(1)  # a ProxyCommand may hold the pipe for longer
        lines = [line for line in list(self._said) if "open failed" not in line]
        self._failure = f"ssh ended with status {status}" + f": {' '.join(lines)}" * bool(lines)

    def _keep_up(self) -> None:
        while True:
            assert self._process is not None
            started = time.monotonic()
            self._end(self._process)
            pause = 0.05 if time.monotonic() - started > _LONGEST_PAUSE else 0.5
            while True:
                time.sleep(pause)
                if self._stopped:
                    return
                if self._start():
                    break
                is_refused = re.search("Permission denied|verification failed|Too many auth", self._failure)
                pause = _REFUSED_PAUSE if is_refused else min(2 * pause, _LONGEST_PAUSE)
