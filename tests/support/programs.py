"""Other programs that tests need. A missing one is a skip, or a failure where RANGEFETCH_TEST_STRICT=1."""

import os
import shutil
import sys

from tests.support.environment import REPOSITORY


def find(name):
    folders = [os.environ.get("PATH", os.defpath), "/usr/sbin", str(REPOSITORY / ".tools/conda/bin")]
    folders += [str(REPOSITORY / ".tools/azurite/node_modules/.bin"), os.path.dirname(sys.executable)]
    return shutil.which(name, path=os.pathsep.join(folders))


def require(name):
    """The program's path."""
    return find(name) or skip_or_fail(f"{name} is not installed")


def skip_or_fail(reason):
    import pytest

    if os.environ.get("RANGEFETCH_TEST_STRICT") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason, allow_module_level=True)
