"""The public surface, collected from the running product as lines of text. `surface.txt` lists those that must stay,
which are the ones that the user docs and `--help` show.

    python -m tests.release.surface          prints the lines that today's code has and the list lacks
    python -m tests.release.surface --add    adds them to the list

Each line states one thing that a user may rely on, so a compatible change only adds lines. A new route, JSON output or
config key needs an example in `surface_daemon` or `surface_settings` before it is seen.
"""

import argparse
import os
import re
import sys
import tempfile
import traceback
from pathlib import Path

from tests.release import surface_daemon, surface_python, surface_settings
from tests.support import forks
from tests.support.daemon import Daemon
from tests.support.environment import REPOSITORY, clean_environment
from tests.support.origin import Origin

LIST = Path(__file__).with_name("surface.txt")


def listed():
    return LIST.read_text(encoding="utf-8").splitlines()


def is_documented(line):
    """A JSON field or a Python name counts if a page for users has it. The other kinds are documented whole."""
    kind, _, rest = line.partition(" ")
    if kind not in ("json", "python"):
        return True
    pages = [page for page in (REPOSITORY / "docs").glob("*.md") if page.stem not in ("architecture", "performance")]
    shown = " ".join(re.findall(r"```.*?```|`[^`]*`", " ".join(page.read_text() for page in pages), re.DOTALL))
    if kind == "json":
        name, _, path = rest.partition(": ")
        names = re.findall(r"\w+", path)
        if name in ("rangefetch status", "rangefetch cache ls"):
            return False
    else:
        names = [name for name in re.findall(r"\.(\w+)", rest.split()[0]) if not name.startswith("__")]
    return all(re.search(rf"\b{name}\b", shown) for name in names) and ".control" not in rest and ".client." not in rest


def collect(folder):
    """The lines, and the traceback of each collector that broke off. The others still run."""
    lines, failures = set(), []
    with Origin(s3=True) as origin:
        flags = surface_daemon.prepare(origin)
        env = origin.aws_environment | dict.fromkeys(("HF_ENDPOINT", "STORAGE_EMULATOR_HOST"), origin.base)
        env["AZURE_STORAGE_CONNECTION_STRING"] = f"BlobEndpoint={origin.base}"
        with Daemon(*flags, env=env) as daemon:
            for collector in (
                surface_settings.commands(),
                surface_settings.variables(folder),
                surface_settings.config_keys(folder),
                surface_python.exports(),
                surface_python.instances(daemon, origin, folder),
                surface_daemon.data_routes(daemon, origin),
                surface_daemon.headers(daemon, origin),
                surface_daemon.command_output(daemon, origin),
                surface_daemon.metrics(daemon),
                surface_daemon.log_fields(daemon),
            ):
                try:
                    lines.update(collector)
                except Exception:
                    failures.append(traceback.format_exc())
    return lines, failures


def main():
    parser = argparse.ArgumentParser(description="Print the lines of the public surface that the list lacks.")
    parser.add_argument("--add", action="store_true", help="also add them to the list")
    add = parser.parse_args().add
    with tempfile.TemporaryDirectory(prefix="rf-", dir="/tmp") as folder:
        environment = clean_environment(folder)
        os.environ.clear()
        os.environ.update(environment)
        with forks.enabled():
            lines, failures = collect(Path(folder))
    if failures:
        sys.exit("\n".join(failures))
    lines = set(filter(is_documented, lines))
    sys.stdout.writelines(f"{line}\n" for line in sorted(lines.difference(listed())))
    if add:
        LIST.write_text("".join(f"{line}\n" for line in sorted(lines.union(listed()))), encoding="utf-8")


if __name__ == "__main__":
    main()
