"""What tools leave beside shards, and is no data."""

import re

_LEFTOVER = re.compile(  # A source's path is percent-encoded.
    r"\..*|_temporary|__MACOSX|_SUCCESS|_(started|committed)_.*|.*_(\$|%24)folder(\$|%24)|lost(\+|%2B)found", re.DOTALL
)
# zarr and torch.distributed.checkpoint cannot open their data without these.
_NEEDED = {".zarray", ".zattrs", ".zgroup", ".zmetadata", ".metadata"}


def is_leftover(path: str) -> bool:
    """Of a file's or a folder's path below the folder that was named."""
    for step in path.split("/"):
        if step == ".nv-meta":  # Energon's index, which has hidden files of its own.
            return False
        if step not in _NEEDED and _LEFTOVER.fullmatch(step):
            return True
    return False
