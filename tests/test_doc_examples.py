"""The Python examples of the README and of each page in docs/.

A page's ```python blocks run in order, as one script, in an empty folder. TENSORWIRE_URL names a server that has the
places `cpu` and `cpu:1`. A block fenced ```python no-run has only its syntax checked.
"""

import re
import subprocess
import sys
import textwrap

import pytest

from servers import ROOT, clean_environment, serve

FENCED = re.compile(r"^ *(?P<fence>`{3,})(?P<label>[^`\n]*)\n(?P<code>.*?)^ *(?P=fence) *$", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(text, label):
    """Each block with this label, and how many lines come before its code."""
    for found in FENCED.finditer(text):
        if found["label"].split() == label.split():
            yield text.count("\n", 0, found.start("code")), textwrap.dedent(found["code"])


def script(text):
    """The blocks that run, each on the lines that it has in the page, so that a traceback points into the page."""
    lines = []
    for start, code in blocks(text, "python"):
        lines += [""] * (start - len(lines)) + code.splitlines()
    return "\n".join(lines)


@pytest.fixture(scope="module")
def url(place):
    """A server of their own, since examples leave named tensors and programs behind."""
    with serve(places=f"{place},cpu,cpu:1") as running:
        yield running.url


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, url, tmp_path):
    text = page.read_text(encoding="utf-8")
    for start, code in blocks(text, "python no-run"):
        compile("\n" * start + code, page, "exec")
    if source := script(text):
        path = tmp_path / f"{page.name}.py"
        path.write_text(source, encoding="utf-8")
        environment = clean_environment(TENSORWIRE_URL=url)
        run = subprocess.run([sys.executable, path], capture_output=True, text=True, cwd=tmp_path, env=environment)
        assert run.returncode == 0, run.stdout + run.stderr


def test_blocks_are_found_on_their_own_lines():
    page = "# Title\n```python\na = 1\n```\n```python no-run\nb\n```\n```sh\nc\n```\n- item\n  ```python\n  d\n  ```\n"
    assert {n: line for n, line in enumerate(script(page).splitlines(), 1) if line} == {3: "a = 1", 13: "d"}
