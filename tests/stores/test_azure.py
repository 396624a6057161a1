import asyncio
import json
import os
import time
from datetime import UTC, datetime

import pytest
from azure.storage.blob import BlobServiceClient, generate_container_sas

import rangefetch
from rangefetch.clock import Clock
from rangefetch.origin.backend import Demand, Request
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.origin.stores.azure import AzureBackend, configured_account
from rangefetch.origin.stores.buckets import Grant
from rangefetch.origin.target import Replica
from rangefetch.sources import Site
from tests.support import emulators, faults
from tests.support.emulators import AZURE_ACCOUNT, AZURE_KEY, connection_string

VARIABLE = "AZURE_STORAGE_CONNECTION_STRING"


def backend(environ):
    return AzureBackend(BackendSetup(None, Clock(), environ, ""))


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with emulators.azurite(tmp_path_factory.mktemp("azurite")) as port:
        with BlobServiceClient.from_connection_string(connection_string(port)) as service:
            service.create_container("public", public_access="container").upload_blob("key", b"open")
            (private := service.create_container("private")).upload_blob("key", b"closed")
            private.upload_blob("folder", b"", metadata={"hdi_isfolder": "true"})
            private.upload_blob("by-azcopy", b"", metadata={"Hdi_isfolder": "True"})
        yield port


def test_every_spelling_names_one_object(port, start_daemon):
    daemon, host = (
        start_daemon("--allow", "abfs://private", env={VARIABLE: connection_string(port)}),
        f"{AZURE_ACCOUNT}.dfs.core.windows.net",
    )
    spellings = ["az://private/key", "abfs://private/key", f"abfss://private@{host}/key"]
    assert len({daemon.client().version(url) for url in spellings}) == 1
    assert [daemon.get(url).body for url in spellings] == [b"closed"] * 3
    assert daemon.address(spellings[2]) == f"{daemon.base}/az/private@{host}/key"
    assert list(daemon.client().listing(f"abfs://private@{host}/")) == [(f"abfs://private@{host}/key", 6)]
    with pytest.raises(rangefetch.Invalid, match="CONTAINER@ACCOUNT"):
        daemon.client().size("abfs://private@example.org/key")
    for marker in ("folder", "by-azcopy"):
        with pytest.raises(rangefetch.NotFound, match="it is a folder"):
            daemon.client().size(f"az://private/{marker}")
    assert "sig=" not in daemon.log + daemon.metrics() + str(daemon.status())


def test_public_containers_and_signatures_need_no_extra(port, start_daemon, without):
    client = start_daemon(env={VARIABLE: connection_string(port)}, **without("azure")).client()
    assert client.read("az://public/key", 0, 4) == b"open"
    with pytest.raises(rangefetch.Denied, match=r"was anonymous.*pip install '\.\[azure\]'"):
        client.size("az://private/key")
    signature = generate_container_sas(
        AZURE_ACCOUNT, "private", AZURE_KEY, permission="r", expiry=datetime(2100, 1, 1, tzinfo=UTC)
    )
    env = {VARIABLE: f"{connection_string(port, key='')}SharedAccessSignature={signature}"}
    assert start_daemon(env=env, **without("azure")).client().read("az://private/key", 0, 6) == b"closed"


def test_a_name_and_a_key_serve_a_source_s_endpoint(port, start_daemon):
    config = f'[sources.blobs]\nurl = "az://"\nendpoint = "http://127.0.0.1:{port}/{AZURE_ACCOUNT}"'
    env = {"AZURE_STORAGE_ACCOUNT_NAME": AZURE_ACCOUNT, "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY}
    assert start_daemon(env=env, config=config).client().read("blobs://private/key", 0, 6) == b"closed"


def test_without_an_account_the_error_names_the_variables(daemon):
    with pytest.raises(rangefetch.Denied, match=f"AZURE_STORAGE_ACCOUNT_NAME or {VARIABLE}"):
        daemon.client().size("az://container/key")


def test_a_login_of_azure_s_own_tools_is_used_and_another_account_never_gets_the_key(start_daemon, origin, tmp_path):
    (tool := tmp_path / "az").write_text(f"#!/bin/sh\ncat {tmp_path}/token\n")
    tool.chmod(0o755)
    env = {"AZURE_TOKEN_CREDENTIALS": "AzureCliCredential", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    env |= {"AZURE_STORAGE_ACCOUNT_NAME": "mine", "AZURE_STORAGE_ACCOUNT_KEY": AZURE_KEY}
    client = start_daemon(env=env, config=f'[sources.theirs]\nurl = "az://data"\nendpoint = "{origin.base}"').client()
    for token in ("first", "second"):
        (tmp_path / "token").write_text(json.dumps({"accessToken": token, "expires_on": int(time.time()) + 3600}))
        stale = lambda request, token=token: request.headers.get("authorization") != f"Bearer {token}"  # noqa: E731
        origin.fault, content = (
            faults.when(stale, faults.status(401)),
            origin.objects.setdefault("data/key", os.urandom(1 << 20)),
        )
        at = len(token) * 100_000
        assert client.read("theirs://key", at, 9) == content[at : at + 9]
    assert not any(request.query for request in origin.requests)


def test_the_default_chain_ends_in_an_anonymous_request(no_network):
    grant, _ = backend({})._log_in(True)
    assert not grant.headers and "no Azure credentials were found" in grant.advice and not no_network


@pytest.mark.parametrize(
    "text",
    [
        f"DefaultEndpointsProtocol=https;AccountName=acct;AccountKey={AZURE_KEY};EndpointSuffix=core.chinacloudapi.cn",
        f"accountname=acct;accountkey={AZURE_KEY};",
        f"AccountName=acct;AccountKey={AZURE_KEY};BlobEndpoint=http://127.0.0.1:1/acct/",
        "UseDevelopmentStorage=true",
    ],
)
def test_a_connection_string_means_what_it_means_to_the_sdk(no_network, text):
    ours, theirs = configured_account({VARIABLE: text}), BlobServiceClient.from_connection_string(text)
    assert (ours.name, ours.endpoint, ours.key) == (
        theirs.account_name,
        theirs.url.rstrip("/"),
        theirs.credential.account_key,
    )


def test_neither_a_signature_nor_a_read_goes_to_another_account(start_daemon, start_origin):
    mine, theirs = (start_origin({"data/key": content}) for content in (b"mine", b"else"))
    env = {VARIABLE: f"BlobEndpoint={mine.base};SharedAccessSignature=sig=marker"}
    client = start_daemon(env=env, config=f'[sources.theirs]\nurl = "az://"\nendpoint = "{theirs.base}"').client()
    assert client.read("az://data/key", 0, 4) + client.read("theirs://data/key", 0, 4) == b"mineelse"
    assert not any(request.query for request in theirs.requests)
    parent = start_daemon("--allow", "az://", env={VARIABLE: f"BlobEndpoint={theirs.base}"})
    with pytest.raises(rangefetch.Denied, match="same endpoint"):
        start_daemon("--parent", parent.base, env=env).client().size("az://data/key")


@pytest.mark.parametrize(
    ("variables", "suffix", "secret"),
    [
        ({"AZURE_STORAGE_ACCOUNT_NAME": "acct", "AZURE_STORAGE_SAS_TOKEN": "sig=SAS"}, "core.windows.net", "SAS"),
        ({"AZURE_STORAGE_ACCOUNT_NAME": "acct", "AZURE_STORAGE_SAS_TOKEN": "sig=SAS"}, "core.usgovcloudapi.net", None),
        (
            {VARIABLE: "AccountName=acct;EndpointSuffix=core.chinacloudapi.cn;SharedAccessSignature=sig=SAS"},
            "core.chinacloudapi.cn",
            "SAS",
        ),
        (
            {VARIABLE: "AccountName=acct;EndpointSuffix=core.chinacloudapi.cn;SharedAccessSignature=sig=SAS"},
            "core.windows.net",
            None,
        ),
        ({}, "core.windows.net", "TOKEN"),
        ({}, "core.chinacloudapi.cn", None),
        ({"AZURE_AUTHORITY_HOST": "https://login.microsoftonline.us"}, "core.usgovcloudapi.net", "TOKEN"),
        ({"AZURE_AUTHORITY_HOST": "https://login.microsoftonline.us"}, "core.windows.net", None),
    ],
)
def test_a_request_goes_to_the_cloud_that_its_url_names_with_no_credentials_of_another(
    no_network, variables, suffix, secret
):
    azure = backend(variables)
    azure._get_token = lambda: (Grant({"Authorization": "Bearer TOKEN"}), 3600)
    replica = Replica(azure.expand(f"az://box@acct.dfs.{suffix}/key"), Site())
    prepared = asyncio.run(azure.prepare(Request(replica, Demand()), ""))
    assert prepared.url.startswith(f"https://acct.blob.{suffix}/box/key")
    assert [word for word in ("SAS", "TOKEN") if word in f"{prepared.url} {prepared.headers}"] == (
        [secret] if secret else []
    )
