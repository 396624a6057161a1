import pytest

from rangefetch.origin.http.network import is_link_local


@pytest.mark.parametrize(
    "host",
    [
        "169.254.169.254",
        "169.254.0.1.",
        "2852039166",
        "0xa9.0xfe.0xa9.0xfe",
        "[fe80::1%eth0]",
        "::ffff:a9fe:a9fe",
        "fd00:ec2::254",
    ],
)
def test_link_local_addresses_are_known_in_every_spelling(host):
    assert is_link_local(host)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1", "10.0.0.1", "169.255.0.1", "169.254.example.org", "", "\0"])
def test_other_hosts_are_not(host):
    assert not is_link_local(host)
