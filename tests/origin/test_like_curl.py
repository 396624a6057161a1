"""Odd but ordinary replies, host names and CA settings, played to curl and to a daemon.

Both must get the object, or neither. `DIFFERENT` has the exceptions, each with its words in docs/guarantees.md.
"""

import contextlib
import gzip
import random
import re
import socket
import socketserver
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pytest
import trustme

import rangefetch
from tests.support.daemon import Daemon
from tests.support.environment import REPOSITORY
from tests.support.programs import require

GUARANTEES = " ".join((REPOSITORY / "docs/guarantees.md").read_text().split())
DATA = random.Random(1).randbytes(40_000)


def reply(first=b"HTTP/1.1 %b", *, more=b"", before=b"", length=b"Content-Length: %d\r\n", end=b"\r\n", frame=bytes):
    """The object or the range that is asked for. `first` gets the status, and `length` the body's length."""

    def answer(request):
        status, body, fields = b"200 OK", DATA, b'ETag: "1"\r\n'
        if span := re.search(rb"(?i)\nrange: bytes=(\d+)-(\d+)", request):
            start, body = int(span[1]), DATA[int(span[1]) : int(span[2]) + 1]
            status = b"206 Partial Content"
            fields += b"Content-Range: bytes %d-%d/%d\r\n" % (start, start + len(body) - 1, len(DATA))
            if not body:
                return fixed(b"HTTP/1.1 416 No")(request)
        line = first.replace(b"%b", status).replace(b"%c", status[:3])
        fields += length.replace(b"%d", b"%d" % len(body)).replace(b"%-", b"%d" % (len(body) - 1))
        return before + (line + b"\r\n" + more + fields + b"\r\n").replace(b"\r\n", end) + frame(body)

    return answer


def chunked(size=b"%x", *, end=b"\r\n", last=b"0\r\n\r\n", name=b"chunked", more=b""):
    def frame(body):
        parts = body[:1000], body[1000:]
        return b"".join(size % len(part) + end + part + end for part in parts if part) + last

    return reply(length=b"Transfer-Encoding: " + name + b"\r\n" + more, frame=frame)


def fixed(head, body=b""):
    """The same reply whatever is asked."""
    return lambda _: b"%b\r\nContent-Length: %d\r\n\r\n%b" % (head, len(body), body)


def redirect(location, status=b"302 Found", more=b""):
    def answer(request):
        host = re.search(rb"(?i)\nhost: (\S+)", request)[1]
        return fixed(b"HTTP/1.1 %b\r\n%bLocation: %b" % (status, more, location.replace(b"HOST", host)))(request)

    return answer


def edited(old, new):
    return lambda request: reply()(request).replace(old, new, 1)


def needs(text):
    """The object for a request with this text, and else a redirect that sets a cookie."""

    def answer(request):
        again = redirect(request.split()[1], more=b"Set-Cookie: seen=1\r\n")
        return (reply() if text in request else again)(request)

    return answer


REPLIES = {
    "plain": reply(),
    "HTTP 1.0": reply(b"HTTP/1.0 %b"),
    "HTTP 1.2": reply(b"HTTP/1.2 %b"),
    "HTTP 2 in the status line": reply(b"HTTP/2 %c"),
    "no reason": reply(b"HTTP/1.1 %c"),
    "an empty reason": reply(b"HTTP/1.1 %c "),
    "no blank before the reason": reply(b"HTTP/1.1 %cOK"),
    "two blanks before the status": reply(b"HTTP/1.1  %b"),
    "a reason in Latin-1": reply(b"HTTP/1.1 %c Tr\xe8s bien"),
    "the protocol in lower case": reply(b"http/1.1 %b"),
    "no status line": lambda _: DATA,
    "a blank line first": reply(before=b"\r\n"),
    "100 first": reply(before=b"HTTP/1.1 100 Continue\r\n\r\n"),
    "102 and 103 first": reply(before=b"HTTP/1.1 102 Wait\r\n\r\nHTTP/1.1 103 Hints\r\nLink: </a>\r\n\r\n"),
    "bare line feeds": reply(end=b"\n"),
    "a slash in a name": reply(more=b"x-goog-meta-team/owner: someone\r\n"),
    "a blank in a name": reply(more=b"x-amz-meta-first name: a\r\n"),
    "brackets in a name": reply(more=b"x-meta-tags[0]: a\r\n"),
    "UTF-8 in a name": reply(more="x-meta-größe: a\r\n".encode()),
    "an empty name": reply(more=b": a\r\n"),
    "a pseudo-header": reply(more=b":status: 200\r\n"),
    "a blank before the colon": reply(more=b"Server : a\r\n"),
    "a blank before the first name": reply(more=b" Server: a\r\n"),
    "an empty value": reply(more=b"X-Empty:\r\n"),
    "Latin-1 in a value": reply(more=b'Content-Disposition: attachment; filename="r\xe9sum\xe9.bin"\r\n'),
    "controls in a value": reply(more=b"X-Note: a\x01\x1b\x7fb\r\n"),
    "a carriage return in a value": reply(more=b"X-Note: a\rb\r\n"),
    "a NUL in a value": reply(more=b"X-Note: a\0b\r\n"),
    "a folded value": reply(more=b"X-Note: a\r\n\tb\r\n"),
    "a line with no colon": reply(more=b"warning from a script\r\n"),
    "a value of 60 KB": reply(more=b"Content-Security-Policy: " + b"a" * 60_000 + b"\r\n"),
    "500 fields": reply(more=b"X-Note: a\r\n" * 500),
    "a bad cookie": reply(more=b"Set-Cookie: ;;=\xff; Max-Age\r\n"),
    "a bad date": reply(more=b"Last-Modified: yesterday\r\nDate: 0\r\n"),
    "two ETags": reply(more=b"ETag: other\r\n"),
    "no ranges, it says": reply(more=b"Accept-Ranges: none\r\n"),
    "an offer to upgrade": reply(more=b"Upgrade: h2,h2c\r\nConnection: Upgrade\r\n"),
    "a Location with the data": reply(more=b"Location: /elsewhere\r\n"),
    "the encoding identity": reply(more=b"Content-Encoding: identity\r\n"),
    "a character set as the encoding": reply(more=b"Content-Encoding: UTF-8\r\n"),
    "an empty encoding": reply(more=b"Content-Encoding:\r\n"),
    "data labelled as HTML": reply(more=b"Content-Type: text/html\r\n"),
    "data labelled as text": reply(more=b"Content-Type: text/plain\r\n"),
    "names in lower case": reply(length=b"content-length: %d\r\n"),
    "a length with blanks": reply(length=b"Content-Length: \t %d \t\r\n"),
    "a length with zeros": reply(length=b"Content-Length: 00000000000000000000%d\r\n"),
    "a length with a plus": reply(length=b"Content-Length: +%d\r\n"),
    "a length twice": reply(length=b"Content-Length: %d\r\nContent-Length: %d\r\n"),
    "a length twice in one field": reply(length=b"Content-Length: %d, %d\r\n"),
    "two lengths": reply(length=b"Content-Length: %-\r\nContent-Length: %d\r\n"),
    "a negative length": reply(length=b"Content-Length: -1\r\n"),
    "a word as the length": reply(length=b"Content-Length: unknown\r\n"),
    "no length": reply(length=b""),
    "bytes after the body": reply(frame=lambda body: body + b"\r\n"),
    "a body that is cut": reply(frame=lambda body: body[:0]),
    "chunks": chunked(),
    "chunks in capitals": chunked(b"%X", name=b"Chunked"),
    "chunk sizes with zeros": chunked(b"%016x"),
    "chunk sizes with blanks": chunked(b"%x  "),
    "chunk extensions": chunked(b'%x;sig="a b"'),
    "chunks with bare line feeds": chunked(end=b"\n", last=b"0\n\n"),
    "chunks and trailers": chunked(last=b"0\r\nX-Sum: 1\r\n\r\n"),
    "chunks and a length": chunked(more=b"Content-Length: 3\r\n"),
    "chunks after identity": chunked(name=b"identity, chunked"),
    "the framing identity": reply(more=b"Transfer-Encoding: identity\r\n"),
    "a range with no unit": edited(b"Range: bytes ", b"Range: "),
    "a range with an equals sign": edited(b"Range: bytes ", b"Range: bytes="),
    "a range of an unknown whole": edited(b"/%d\r\n" % len(DATA), b"/*\r\n"),
    "200 with a range": edited(b"206 Partial Content", b"200 OK"),
    "ranges are ignored": fixed(b"HTTP/1.1 200 OK", DATA),
    "203": fixed(b"HTTP/1.1 203 Non-Authoritative Information", DATA),
    "gzip unasked": fixed(b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip", gzip.compress(DATA)),
    **{f"status {status}": fixed(b"HTTP/1.1 %d No" % status) for status in (204, 304, 401, 403, 404, 500)},
    **{f"redirect {status}": redirect(b"/a/target", b"%d Go" % status) for status in (300, 301, 302, 303, 307, 308)},
    "to a whole URL": redirect(b"http://HOST/a/target"),
    "to a scheme in capitals": redirect(b"HTTP://HOST/a/target"),
    "to a URL with no scheme": redirect(b"//HOST/a/target"),
    "to a relative path": redirect(b"target"),
    "to a relative path with dots": redirect(b"../b/../a/./target"),
    "to a path with dots": redirect(b"/b/../a/./target"),
    "to a URL with dots": redirect(b"http://HOST/b/../a/target"),
    "to a path with an empty step": redirect(b"/a//target"),
    "to a path with a blank": redirect(b"/a/the target"),
    "to a path in UTF-8": redirect("/a/tärget".encode()),
    "to a fragment": redirect(b"/a/target#part"),
    "to a query with odd signs": redirect(b"/a/target?a=b|c&d={e}&f=../%zz"),
    "to a padded location": redirect(b"  /a/target  "),
    "to two locations": redirect(b"/nowhere", more=b"Location: /a/target\r\n"),
    "to nowhere": fixed(b"HTTP/1.1 302 Found"),
    "to a file": redirect(b"file:///dev/null"),
    "to itself": needs(b"what no request has"),
    "to itself with a cookie": needs(b"seen=1"),
}
TARGETS = ("/a/target", "/a//target", "/a/the target", "/a/tärget")
HOSTS = {
    **{host: host for host in ("localhost", "LocalHost", "data.localhost", "my_data.localhost", "bücher.localhost")},
    **{host: host for host in ("straße.localhost", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]")},
    "a login": "reader:p%40ss@127.0.0.1",
}
DIFFERENT = {
    "two lengths": "Two lengths that differ",
    "203": "Status 203",
    "gzip unasked": "A `Content-Encoding` that was not asked for",
    "dots in the URL": "steps in a URL",
    "straße.localhost": "`ß`",
    "down to http": "A redirect from https to http",
}


class Server(socketserver.ThreadingTCPServer):
    daemon_threads, request_queue_size = True, 512

    def __init__(self, context=None):
        super().__init__(("127.0.0.1", 0), None)
        self.context, self.port, self.replies = context, self.server_address[1], dict(REPLIES)
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def finish_request(self, connection, _):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if self.context:
                connection = stack.enter_context(self.context.wrap_socket(connection, server_side=True))
            with connection.makefile("rb") as file:
                request = b"".join(iter(lambda: (line := file.readline()).strip() and line, b""))
            if request:
                path = unquote(request.split()[1].partition(b"?")[0].decode())
                missing = fixed(b"HTTP/1.1 404 Not Found")
                answer = reply() if path in TARGETS else self.replies.get(path.removeprefix("/a/")[:-4], missing)
                connection.sendall(answer(request))
                connection.shutdown(socket.SHUT_WR)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


def curl_reads(url, environment, *flags):
    """It is told to behave as a browser does: to follow redirects, keep cookies and undo an encoding that it knows."""
    command = [require("curl"), "-q", "-gsfL", "-m", "60", "--max-redirs", "30", "-b", "", *flags, url]
    if "gzip" in url:
        command += ["--compressed"]
    done = subprocess.run(command, env=environment, capture_output=True, check=False)
    return done.returncode == 0 and done.stdout == DATA


def daemon_reads(url, daemon):
    try:
        assert daemon.client().read(url, 0, len(DATA)) == DATA, "it gave wrong bytes, and no error"
    except rangefetch.Error as error:
        return str(error)
    return True


def assert_agree(name, by_curl, by_daemon):
    if name in DIFFERENT:
        assert by_curl and by_daemon is not True
        assert DIFFERENT[name] in GUARANTEES
    else:
        assert (by_daemon is True) == by_curl, by_daemon


@pytest.fixture(scope="module")
def outcomes():
    """All are played at once, since each refusal takes the daemon a while to believe.

    Only a refusal is hurried. The server closes unannounced, so a read that takes five requests may take nine tries.
    """

    def play(name, url):
        by_curl = curl_reads(url, hasty.environment)
        return by_curl, daemon_reads(url, patient if by_curl and name not in DIFFERENT else hasty)

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(32) as pool:
        hasty, patient = (stack.enter_context(Daemon("--deadline", deadline)) for deadline in ("3s", "60s"))
        cases = {name: ("127.0.0.1", name.replace(" ", "%20")) for name in REPLIES}
        cases |= {name: (host, "plain") for name, host in HOSTS.items()}
        cases["dots in the URL"] = "127.0.0.1", "b/../plain"
        # Each has a server of its own, so that one's faults do not slow another.
        urls = [f"http://{host}:{stack.enter_context(Server()).port}/a/{path}.bin" for host, path in cases.values()]
        return dict(zip(cases, pool.map(play, cases, urls), strict=True))


@pytest.mark.parametrize("name", [*REPLIES, *HOSTS, "dots in the URL"])
def test_replies_and_host_names(outcomes, name):
    assert_agree(name, *outcomes[name])


def test_the_table_has_both_outcomes(outcomes):
    assert outcomes["plain"] == (True, True) and not outcomes["status 404"][0]


ROOT = trustme.CA()
MIDDLE = ROOT.create_child_ca()
OTHER = trustme.CA()
CA_SETTINGS = {
    "a file": ("SSL_CERT_FILE", ROOT),
    "curl's own variable": ("CURL_CA_BUNDLE", ROOT),
    "a folder": ("SSL_CERT_DIR", ROOT),
    "a bundle with comments and CRLF": ("CURL_CA_BUNDLE", ROOT),
    "only the intermediate authority": ("CURL_CA_BUNDLE", MIDDLE),
    "another authority": ("CURL_CA_BUNDLE", OTHER),
    "another name": ("CURL_CA_BUNDLE", ROOT),
    "a wildcard": ("CURL_CA_BUNDLE", ROOT),
    "a name with its last dot": ("CURL_CA_BUNDLE", ROOT),
    "only a common name": ("CURL_CA_BUNDLE", ROOT),
    "TLS 1.2": ("CURL_CA_BUNDLE", ROOT),
    "down to http": ("CURL_CA_BUNDLE", ROOT),
}


@pytest.mark.parametrize("name", CA_SETTINGS)
def test_ca_settings(tmp_path, start_daemon, name):
    (variable, authority), context = CA_SETTINGS[name], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    host = "a.data.localhost" + "." * (name == "a name with its last dot")
    names = {"another name": ["other.localhost"], "a wildcard": ["*.data.localhost"]}.get(name, [host.rstrip(".")])
    names = ["reader@data.localhost"] if name == "only a common name" else names
    MIDDLE.issue_cert(*names, common_name="a.data.localhost").configure_cert(context)
    if name == "TLS 1.2":
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    pem = authority.cert_pem.bytes()
    if "comments" in name:
        pem = ("# Autorité\n\n".encode() + OTHER.cert_pem.bytes() + b"\nOurs\n====\n" + pem).replace(b"\n", b"\r\n")
    (path := tmp_path / "ca.pem").write_bytes(pem)
    if variable == "SSL_CERT_DIR":
        subprocess.run([require("openssl"), "rehash", path := tmp_path], check=True)
    settings = {"SSL_CERT_FILE": None, "SSL_CERT_DIR": None, variable: path}
    daemon = start_daemon("--deadline", "3s", env=settings)
    with Server(context) as server, Server() as plain:
        if name == "down to http":
            server.replies["plain"] = redirect(b"http://127.0.0.1:%d/a/target" % plain.port)
        url, pinned = f"https://{host}:{server.port}/a/plain.bin", f"{host}:{server.port}:127.0.0.1"
        by_curl = curl_reads(url, daemon.environment, "--resolve", pinned)
        assert_agree(name, by_curl, daemon_reads(url, daemon))
    assert by_curl == (name not in ("another authority", "another name"))
