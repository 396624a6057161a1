"""Exports, signatures and the members of returned objects, named by how a user gets them and not by their modules."""

import inspect
from importlib.metadata import entry_points

import rangefetch
from tests.release.contents import MEMBERS, tar_of

_PROTOCOLS = {
    *("__array__", "__call__", "__contains__", "__enter__", "__exit__"),
    *("__getitem__", "__getitems__", "__iter__", "__len__"),
}
# What other libraries' base classes add varies with their versions, so only these names count.
_INHERITED = _PROTOCOLS | {"cat", "close", "closed", "open", "read", "readinto", "readline", "seek", "size", "tell"}


def _signature(name, function):
    """One line for each number of positional arguments that makes a call, each keyword and each default."""
    parameters = inspect.signature(function).parameters.values()
    positional = [one for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    needed = [f"{one.name}=" for one in parameters if one.kind is one.KEYWORD_ONLY and one.default is one.empty]
    for count in range(sum(one.default is one.empty for one in positional), len(positional) + 1):
        yield f"python {name}({', '.join([one.name for one in positional[:count]] + sorted(needed))})"
    for one in parameters:
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            yield f"python {name} takes {'*args' if one.kind is one.VAR_POSITIONAL else '**keywords'}"
        elif one.kind is not one.POSITIONAL_ONLY:
            yield f"python {name} keyword {one.name}"
        if one.default is not one.empty:
            yield f"python {name} default {one.name}={one.default!r}"


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "rangefetch"


def _members(name, instance):
    kinds = type(instance).__mro__
    own = {member for kind in kinds if _is_ours(kind) for member in vars(kind)}
    if not any(kind.__module__.startswith("fsspec") for kind in kinds):
        own.update(getattr(instance, "__dict__", ()))
    for member in own | _INHERITED:
        if (member in _PROTOCOLS or not member.startswith("_")) and hasattr(instance, member):
            yield f"python {name}.{member}"
            value = getattr(instance, member)
            if member in own and inspect.isroutine(value) and (member == "__call__" or member not in _PROTOCOLS):
                yield from _signature(f"{name}.{member}", value)
    for kind in kinds:
        if kind.__name__ in ("AbstractBufferedFile", "AbstractFileSystem", "BufferedIOBase"):
            yield f"python {name} is a {kind.__name__}"


def exports():
    for name in (*rangefetch.__all__, "__version__"):
        if (value := getattr(rangefetch, name, None)) is None:
            continue
        yield f"python rangefetch.{name}"
        if isinstance(value, type) and issubclass(value, BaseException):
            yield from (f"python {name} is a {base.__name__}" for base in value.__mro__[1:-3])
        elif callable(value):
            yield from _signature(name, value)


def instances(daemon, origin, folder):
    tokens, tar = origin.add("python/tokens.npy", bytes(4096)), origin.add("python/shard.tar", tar_of(MEMBERS))
    with rangefetch.Client(daemon.socket) as client:
        yield from _members("Client", client)
        with client.open(tokens) as file:
            yield from _members("Client.open()", file)
        yield from _members("Client.array()", client.array(tokens, "uint16"))
        yield from _members("Client.tar()", client.tar(tar))
        with client.prefetch([(tokens, 0, 1)]) as plan:
            yield from _members("Client.prefetch()", plan)
        yield from _members("TokenDataset", rangefetch.TokenDataset(tokens, 8, dtype="uint16", client=client))
        yield from _members("TarDataset", rangefetch.TarDataset(tar, client=client))
        yield from _members("WidsFiles", rangefetch.WidsFiles(folder, client=client))

    from rangefetch.client.filesystem import RangefetchFileSystem

    for entry in entry_points(group="fsspec.specs", name="rangefetch"):
        if entry.load() is RangefetchFileSystem:
            yield f"python fsspec protocol {entry.name}"
    yield from _signature("RangefetchFileSystem", RangefetchFileSystem.__init__.__get__(object()))
    system = RangefetchFileSystem(daemon.socket, skip_instance_cache=True)
    yield from _members("RangefetchFileSystem", system)
    with system.open(tokens) as file:
        yield from _members("RangefetchFileSystem.open()", file)
