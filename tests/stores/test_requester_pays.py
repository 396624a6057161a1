"""A requester-pays bucket is paid for only by the readers that agree to it."""

import botocore.session
import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.support import faults

PAYS = {"x-amz-request-payer": "requester"}


@pytest.mark.parametrize("through_a_parent", [False, True])
def test_one_readers_consent_pays_for_no_other_reader(start_daemon, s3_origin, through_a_parent):
    contents = {name: s3_origin.add_virtual(f"paid/{name}", 1 << 24) for name in ("sample", "other")}
    s3_origin.fault = faults.when(
        lambda one: "x-amz-request-payer" not in one.headers, faults.s3_error(403, "AccessDenied")
    )
    flags = "--allow", "s3://paid", "--deadline", "5s"
    daemon = start_daemon(*flags, env=s3_origin.aws_environment)
    if through_a_parent:
        daemon = start_daemon(*flags, "--parent", daemon.base, env=s3_origin.aws_environment)
    client = botocore.session.Session().create_client("s3", endpoint_url=f"{daemon.base}/s3")
    assert len(client.list_objects_v2(Bucket="paid", RequestPayer="requester")["Contents"]) == 2
    for page in (0, 100, 200):  # The last two take the shortcut.
        reply = daemon.get("s3://paid/sample", PAYS | {"Range": f"bytes={page * PAGE}-{page * PAGE + 9}"})
        assert reply.body == contents["sample"][page * PAGE : page * PAGE + 10], reply.body

    s3_origin.clear_log()
    for url, offset in (("s3://paid/other", 0), ("s3://paid/sample", 300 * PAGE)):
        with pytest.raises(rangefetch.Denied, match="requester_pays = true"):
            daemon.client().read(url, offset, 10)
    assert daemon.get("/s3/paid?list-type=2").status == 403
    assert daemon.cli("prefetch", "s3://paid/other").returncode == 1
    assert {request.status for request in s3_origin.requests} == {403}
