"""Commands and flags from click's tree, and the variables and config keys that `serve` is seen to take."""

import contextlib
import grp
import json
import os
import sys

import click
import trustme

from rangefetch.cli import main
from tests.support import forks
from tests.support.environment import clean_environment

# Too long for a socket, not ASCII for a token, no file's name, and no size, time, address or URL.
_NONSENSE = "é" * 60
_NOWHERE = "http://127.0.0.1:1"


def _root():
    groups = [value for value in vars(main).values() if isinstance(value, click.Group)]
    return next(group for group in groups if "serve" in group.list_commands(click.Context(group)))


def _command(name, command, parent):
    context = click.Context(command, parent, **command.context_settings)
    yield f"command {name}"
    # Not from `get_params`, which keeps the help option of the first context that a test gave the command.
    yield from (f"command {name} {word}" for word in command.get_help_option_names(context) if command.add_help_option)
    parameters = command.params
    arguments = [one for one in parameters if isinstance(one, click.Argument)]
    needed = []
    for one in parameters:
        words = [f"argument {arguments.index(one) + 1}"] if one in arguments else [*one.opts, *one.secondary_opts]
        needed += [max(words, key=len)] if one.required else []
        for word in words:
            line = f"command {name} {word}"
            yield line if one in arguments or one.is_flag else f"{line} VALUE"
            if one.multiple or one.nargs == -1:
                yield f"{line} repeats"
            if isinstance(one.type, click.Choice):
                yield from (f"{line} {choice}" for choice in one.type.choices)
    yield f"command {name} needs {' and '.join(sorted(needed)) or 'nothing'}"
    for word in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from _command(f"{name} {word}", command.get_command(context, word), context)


def commands():
    yield from _command("rangefetch", _root(), None)


def _starts(folder, trials):
    """For each set of variables, whether a daemon starts with it."""
    command = [sys.executable, "-m", "rangefetch", "serve", "--temporary"]  # It ends by itself, as its input has.
    with contextlib.chdir(folder):
        return [
            forks.run(command, env=clean_environment(folder, {"RANGEFETCH_SOCKET": "trial.sock"} | one)).returncode == 0
            for one in trials
        ]


def variables(folder):
    """A variable counts if nonsense in it stops the daemon's start, or becomes the name of a new folder."""
    root = _root()
    flags = [one.opts[0] for one in root.get_command(click.Context(root), "serve").params if not one.hidden]
    names = ["RANGEFETCH_" + flag.removeprefix("--").replace("-", "_").upper() for flag in (*flags, "token")]
    plain, *started = _starts(folder, [{}, *({name: _NONSENSE + name} for name in names)])
    assert plain, "a daemon does not start even without nonsense"
    for name, ok in zip(names, started, strict=True):
        if not ok or (folder / (_NONSENSE + name)).is_dir():
            yield f"variable {name}"


def _config_examples(folder):
    """By the line that each stands for. Together they make one valid file."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls.pem")
    (folder / "token").write_text("a-token")
    (folder / "empty.lock").write_text('{"rangefetch_lock": 1, "files": 0}')
    scalars = {
        "socket": "trial.sock",
        "listen": "127.0.0.1:0",
        "cache_dir": "cache",
        "max_size": "1GiB",
        "min_free": "0%",
        "deadline": "1m",
        "revalidate": "1m",
        "allow": ["s3://bucket/"],
        "parent": _NOWHERE,
        "token": "a-token",
        "token_file": "token",
        "open_reads": True,
        "offline": False,
        "locked": "empty.lock",
        "group": grp.getgrgid(os.getgid()).gr_name,
        "ca_file": "ca.pem",
        "metrics_listen": "127.0.0.1:0",
        "log-format": "json",
    }
    examples = {key.replace("-", "_"): f"{key} = {json.dumps(value)}" for key, value in scalars.items()}
    examples["tls_listen, tls_cert, tls_key"] = 'tls_listen = "127.0.0.1:0"\ntls_cert = "tls.pem"\ntls_key = "tls.pem"'
    site = {
        "headers": '{ X-Key = "value" }',
        "endpoint": f'"{_NOWHERE}"',
        "profile": '"a-profile"',
        "region": '"auto"',
        "anonymous": "true",
    }
    source = site | {"immutable": "true", "mirrors": '["s3://mirror"]'}
    source = {key: f"{key} = {value}" for key, value in source.items()}
    source |= {f"mirrors[].{key}": f'mirrors = [{{ url = "s3://mirror", {source[key]} }}]' for key in site}
    for number, (key, text) in enumerate(source.items()):
        examples[f"sources.NAME.{key}"] = f'sources.name{number} = {{ url = "s3://bucket/{number}", {text} }}'
    for key, (url, value) in {
        "addressing_style": ("s3://", '"virtual"'),
        "requester_pays": ("s3://paid", "true"),
        "ignore_query": (f"{_NOWHERE}/signed", "true"),
        "stored_bytes": (f"{_NOWHERE}/stored", "true"),
        "options": ("memory://folder", "{ name = 1 }"),
    }.items():
        examples[f"sources.NAME.{key}"] = f'sources.{key} = {{ url = "{url}", {key} = {value} }}'
    examples["sources.NAME.url"] = 'sources.plain = { url = "s3://bucket/plain" }'
    return examples


def config_keys(folder):
    """A key counts if a daemon starts with it. They are tried one by one only if it refuses them together."""
    examples = _config_examples(folder)

    def accepted(*texts):
        for number, text in enumerate(texts):
            (folder / f"{number}.toml").write_text(text)
        return _starts(folder, [{"RANGEFETCH_CONFIG": f"{number}.toml"} for number in range(len(texts))])

    together, unknown = accepted("\n".join(examples.values()), "no_such_key = 1")
    assert not unknown, "a daemon starts with an unknown key, so a start says nothing about a key"
    for keys, ok in zip(examples, [True] * len(examples) if together else accepted(*examples.values()), strict=True):
        yield from (f"config {key}" for key in keys.split(", ") if ok)
