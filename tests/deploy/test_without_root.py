"""What a user with no rights can do on a node: mount, and run a trainer in Apptainer."""

import pytest

from tests.deploy import lab

URL = f"s3://bucket/tokens/{lab.FIRST}"
READ = f"import hashlib, rangefetch; print(hashlib.sha256(rangefetch.Client().read('{URL}', 0, 2 << 20)).hexdigest())"


def test_a_run_mounts_with_fusermount3_and_leaves_no_mount(nodes):
    done = nodes.first.run(f"rangefetch run --mount s3://bucket/tokens/=data -- sha256sum data/{lab.FIRST}", "ada")
    assert lab.DIGESTS[lab.FIRST] in done.stdout
    assert "/home/ada/data" not in nodes.first.run("cat /proc/mounts").stdout


def test_a_run_mounts_without_fusermount3(nodes):
    nodes.second.run("rm /usr/bin/fusermount*")
    done = nodes.second.run(f"rangefetch run --mount s3://bucket/tokens/=data -- sha256sum data/{lab.FIRST}", "bo")
    assert lab.DIGESTS[lab.FIRST] in done.stdout


@pytest.mark.parametrize("flags", ["", '--contain -B "$(dirname "$RANGEFETCH_SOCKET")"'], ids=["plain", "contained"])
def test_a_trainer_in_apptainer_reads_through_its_run(nodes, flags):
    """The node's own /usr and /opt are the image's."""
    nodes.first.run("mkdir -p /image/{etc,usr,opt,tmp,var/tmp,proc,sys,dev,home}; cp -a /{bin,lib,lib64} /image")
    nodes.first.write("read.py", READ, "cy")
    trainer = f"apptainer exec {flags} -B /usr,/opt /image /opt/rangefetch/bin/python - <read.py"
    done = nodes.first.run(
        f"PATH=$PATH:{lab.PROGRAMS}/bin rangefetch run --data s3://bucket/tokens/ -- sh -c '{trainer}'", "cy"
    )
    assert lab.DIGESTS[lab.FIRST] in done.stdout and "served 2.0 MiB" in done.stderr
