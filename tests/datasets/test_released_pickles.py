"""A checkpoint may hold objects that the release pickled."""

import sys

import pytest

from tests.release.contents import MEMBERS, tar_of
from tests.release.released import Release
from tests.support import forks

_PICKLE = """
    objects = (
        rangefetch.TokenDataset(tokens, 4, "uint8", client=client),
        rangefetch.TarDataset(tar, client=client),
        rangefetch.WidsFiles(folder, client=client),
        client.array(tokens, "uint8"),
        client.tar(tar),
        client,
    )
    result = pickle.dumps((*objects, tar))
"""
# Nothing of rangefetch is imported before the pickle asks for it.
_LOAD = """
import os, pickle, sys
tokens, samples, files, array, tar, client, url = pickle.load(sys.stdin.buffer)
print(tokens[1].tolist(), array[8:10].tolist(), samples[3]["cls"], tar.read("0003.cls"))
print(os.path.getsize(files(url)), client.size(url))
"""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the release does not run here")
def test_what_the_release_pickled_loads_and_reads(daemon, origin, tmp_path):
    tokens, tar = origin.add("tokens", bytes(range(16))), origin.add("shard.tar", packed := tar_of(MEMBERS))
    pickled = Release(tmp_path / "release").run(daemon, _PICKLE, tokens=tokens, tar=tar, folder=str(tmp_path))
    done = forks.run([sys.executable, "-c", _LOAD], input=pickled)
    label, size = MEMBERS["0003.cls"], len(packed)
    assert done.stdout.decode() == f"[4, 5, 6, 7] [8, 9] {label} {label}\n{size} {size}\n", done.stderr.decode()
