"""The manual: its links lead somewhere, and its first run works as it is printed."""

import os
import random
import re
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.environment import REPOSITORY
from tests.support.node import Node
from tests.support.ports import free_port
from tests.support.programs import require

PAGES = sorted(page for folder in (".", "docs", "benchmarks") for page in (REPOSITORY / folder).glob("*.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links(page):
    """Each link's file and anchor."""
    targets = (link.partition("#") for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)))
    return [((page.parent / name).resolve() if name else page, anchor) for name, _, anchor in targets]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(REPOSITORY)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = [
        (file, anchor) for file, anchor in links(page) if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert {file for file, _ in links(REPOSITORY / "README.md")} >= set((REPOSITORY / "docs").glob("*.md"))


def test_the_first_run_survives_the_flaky_server_and_the_second_needs_none(tmp_path):
    require("curl")
    address = f"127.0.0.1:{free_port()}"
    page = (REPOSITORY / "docs/start.md").read_text(encoding="utf-8").replace("127.0.0.1:8000", address)
    first, second = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    server = [sys.executable, *re.search(r"python3 (examples/.*) &", page)[1].split()]
    with subprocess.Popen(server, cwd=REPOSITORY, stdout=subprocess.PIPE) as origin, closing(Node()) as node:
        try:
            assert origin.stdout.readline()
            environment = node.environment | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
            script = ["bash", "-ec", f"{first}kill -9 {origin.pid}\n{second}"]
            done = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
        finally:
            origin.kill()
    assert done.returncode == 0, done.stderr
    assert "survived" in done.stderr and "served 8.0 MiB (100% hits)" in done.stderr, done.stderr
    assert (tmp_path / "second.npy").read_bytes() == random.Random(0).randbytes(8 << 20)
