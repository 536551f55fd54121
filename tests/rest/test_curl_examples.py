"""The commands of docs/http-api.md, run in one shell with the real curl, print what the page shows."""

import re
import subprocess

from outside import program
from servers import ROOT, clean_environment, serve

PAGE = (ROOT / "docs" / "http-api.md").read_text()
BLOCKS = "".join(re.findall(r"^```console\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
EXAMPLES = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", BLOCKS, re.MULTILINE)


def test_every_command_prints_what_the_page_shows(tmp_path):
    for name in "bash", "curl", "jq":
        program(name)
    assert len(EXAMPLES) == PAGE.count("\n$ ") > 20
    script = "".join(f"{command}\nprintf '\\0'\n" for command, _ in EXAMPLES)
    with serve("--data-dir", tmp_path / "data", places="cpu,cpu:1") as server:
        environment = clean_environment(URL=server.url, no_proxy="*")
        command = ["bash", "-euo", "pipefail", "-c", script]
        run = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=environment)
    for (command, shown), printed in zip(EXAMPLES, run.stdout.split("\0")):
        assert printed.rstrip("\n") == shown.rstrip("\n"), f"{command}\n{run.stderr}"
    assert (run.returncode, run.stderr) == (0, "")
