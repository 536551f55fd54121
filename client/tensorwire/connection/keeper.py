"""Runs a command until this process's standard input closes. It is started as a script, and imports nothing of ours.

So ssh cannot outlive a client that was killed, and a Ctrl-C that is meant for the client does not end it. It keeps the
terminal, on which it may ask for a password.
"""

import os
import signal
import subprocess
import sys
import threading

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # which the command inherits
    own_group = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)  # which does the same on Windows
    command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, creationflags=own_group)

    def end_with_input() -> None:
        os.read(0, 1)
        command.terminate()

    threading.Thread(target=end_with_input, daemon=True).start()
    os._exit(command.wait() % 256)
