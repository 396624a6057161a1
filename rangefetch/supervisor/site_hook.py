"""Adjusts the Python S3 clients for which `AWS_ENDPOINT_URL_S3` is not enough, as each is imported.

`run` puts a copy of this file on the command's PYTHONPATH as `sitecustomize`. So it runs at the start of each of the
trainer's Pythons, without rangefetch, and then runs the `sitecustomize` that it hides.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any


def _run_endpoint() -> str | None:
    """None if the program has set the variable to something else."""
    endpoint, run = os.environ.get("AWS_ENDPOINT_URL_S3", ""), os.environ.get("RANGEFETCH_URL", "")
    return endpoint if run and endpoint.startswith(run.partition("/~")[0] + "/") else None


def _give_way_to(endpoint: str) -> None:
    """The run's variable outranks AWS_ENDPOINT_URL, in which the program or its launcher may name another store."""
    ours = (os.environ.get("RANGEFETCH_STANDS_FOR", endpoint).rstrip("/"), _run_endpoint())
    if endpoint and endpoint.rstrip("/") not in ours and _run_endpoint():
        del os.environ["AWS_ENDPOINT_URL_S3"]


def _follow_the_endpoint() -> None:
    putenv = os.putenv

    def put_and_follow(name: Any, value: Any) -> None:
        putenv(name, value)
        if os.fsdecode(name) == "AWS_ENDPOINT_URL":
            _give_way_to(os.fsdecode(value))

    os.putenv = put_and_follow
    _give_way_to(os.environ.get("AWS_ENDPOINT_URL", ""))


def _adjust_obstore(module: Any) -> None:
    """obstore ignores AWS_ALLOW_HTTP if it is given client options, as by litdata. It also prefers the variable to an
    endpoint that it is given, and leaves the bucket out of a virtual-hosted request."""
    make = module.S3Store.__new__

    def new(cls: type, *arguments: Any, **options: Any) -> Any:
        store = make(cls, *arguments, **options)
        with contextlib.suppress(Exception):  # Another version is left as it is.
            if (run := _run_endpoint()) and "endpoint_url_s3" not in store.config:
                arguments, options = store.__getnewargs_ex__()
                config = dict(store.config)
                if config.get("endpoint", run) == run:
                    config["virtual_hosted_style_request"] = False
                    options["client_options"] = {**(store.client_options or {}), "allow_http": True}
                else:
                    config["aws_endpoint_url_s3"] = config["endpoint"]
                adjusted = make(cls, *arguments, **{**options, "config": config})
                adjusted.__reduce_ex__ = store.__reduce_ex__  # Its pickle may be loaded outside the run.
                return adjusted
        return store

    module.S3Store.__new__ = staticmethod(new)


def _adjust_s3torchconnector(module: Any) -> None:
    """Its only variable is AWS_ENDPOINT_URL, which would send every other AWS service to the daemon too."""
    make = module.MountpointS3Client

    def client(*arguments: Any, **options: Any) -> Any:
        if not options.get("endpoint") and not options.get("profile"):
            options["endpoint"] = _run_endpoint()
        return make(*arguments, **options)

    module.MountpointS3Client = client


_POLARS_INTO_RUST = (
    ("polars.io.scan_options._options", "ScanOptions", "__init__"),
    ("polars.io.partition", "_SinkOptions", "__init__"),
    ("polars.io.csv.functions", "PyLazyFrame", "new_from_csv"),
    ("polars.io.ndjson", "PyLazyFrame", "new_from_ndjson"),
)


def _adjust_polars(_: Any) -> None:
    """polars too prefers the variable to an endpoint that it is given."""
    for module, class_name, method in _POLARS_INTO_RUST:
        kind = getattr(sys.modules[module], class_name)
        setattr(kind, method, _with_polars_options(getattr(kind, method)))


def _with_polars_options(function: Callable[..., Any]) -> Callable[..., Any]:
    def adjusted(*arguments: Any, **options: Any) -> Any:
        for name in ("storage_options", "cloud_options"):
            if _run_endpoint() and isinstance(given := options.get(name), dict):
                config = {key.lower().removeprefix("aws_"): value for key, value in given.items()}
                if own := config.get("endpoint_url_s3") or config.get("endpoint_url") or config.get("endpoint"):
                    options[name] = {**given, "aws_endpoint_url_s3": own}
                else:
                    options[name] = {key: given[key] for key in given if "virtual_hosted" not in key.lower()}
        return function(*arguments, **options)

    return adjusted


_ADJUSTMENTS: dict[str, Callable[[Any], None]] = {
    "obstore.store": _adjust_obstore,
    "polars": _adjust_polars,
    "s3torchconnector._s3client._s3client": _adjust_s3torchconnector,
}


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _ADJUSTMENTS:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_adjust(module: ModuleType) -> None:
            execute(module)
            with contextlib.suppress(AttributeError, KeyError, TypeError):  # Another version is left as it is.
                _ADJUSTMENTS[module.__name__](module)

        spec.loader.exec_module = execute_and_adjust  # type: ignore[method-assign]
        return spec


def _run_the_hidden_one() -> None:
    later = sys.path[sys.path.index(os.path.dirname(__file__)) + 1 :]
    if (spec := PathFinder.find_spec(__name__, later)) and spec.loader:
        sys.modules[__name__] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())
    _follow_the_endpoint()
    _run_the_hidden_one()
