"""Error replies that no loader can take for data.

Loaders have been seen to use an error's Content-Length as the object's size, its body as tokens, and a 400 as a
reason to retry for ever.
"""

from typing import Literal
from xml.sax.saxutils import escape

from aiohttp import web

from rangefetch.engine.reader import GaveUp
from rangefetch.errors import Denied, Error, Invalid, NotFound, ObjectChanged, OutOfRange, printable
from rangefetch.forbidden import Forbidden
from rangefetch.protocol import codes, header
from rangefetch.ranges import parse_range


class Refusal(Invalid):
    """A request that is not served, with the status that says why."""

    def __init__(self, message: str, status: int = 400, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers or {}


class Unsatisfiable(OutOfRange):
    def __init__(self, message: str, size: int = 0) -> None:
        super().__init__(message)
        self.size = size


class ConditionFailed(ObjectChanged):
    """The request's query names another version."""


_CONDITIONS = ("If-Match", "If-Unmodified-Since")
_STATUSES: tuple[tuple[type[Error], int], ...] = (
    (NotFound, 404),
    (Denied, 403),
    (OutOfRange, 416),
    (ObjectChanged, 412),
    (Invalid, 400),
    (Error, 502),
)
_S3_CODES = {
    401: "AccessDenied",
    403: "AccessDenied",
    404: "NoSuchKey",
    405: "MethodNotAllowed",
    412: "PreconditionFailed",
    416: "InvalidRange",
    501: "NotImplemented",
    502: "BadGateway",
}
Dialect = Literal["plain", "s3", "hub"]


def xml(body: str) -> bytes:
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{body}\n'.encode()


async def failure(request: web.BaseRequest, error: Error, dialect: Dialect) -> web.StreamResponse:
    s3 = dialect == "s3"
    message = printable(str(error), 4000)
    status = next(status for kind, status in _STATUSES if isinstance(error, kind))
    headers = {
        header.ERROR: codes.code_of(error),
        header.MESSAGE: codes.encode_text(message),
        "Cache-Control": "no-store",
    }
    if error.reason:
        headers[header.REASON] = error.reason
    if dialect == "hub":
        headers["X-Error-Message"] = headers[header.MESSAGE]
        if code := error.store_code or ("EntryNotFound" if isinstance(error, NotFound) else ""):
            headers["X-Error-Code"] = code
    if isinstance(error, Refusal):
        status = error.status
        headers |= error.headers
    elif isinstance(error, Forbidden) and error.rule == "token":
        status, headers["WWW-Authenticate"] = 401, 'Basic realm="rangefetch"'
    elif isinstance(error, Unsatisfiable):
        headers["Content-Range"] = f"bytes */{error.size}"
    elif isinstance(error, GaveUp):
        headers |= {header.BLAME: "wait", header.LAST_REPLY: codes.encode_text(error.last_reply)}
    elif status == 412 and not (
        isinstance(error, ConditionFailed) or any(name in request.headers for name in _CONDITIONS)
    ):
        status = 502
    if s3 and status == 400:
        status = 403
    if s3:
        code = _S3_CODES.get(status, "InvalidRequest")
        # By this, AWS's own C client tells an empty object from a bad range.
        size = f"<ActualObjectSize>{error.size}</ActualObjectSize>" if isinstance(error, Unsatisfiable) else ""
        body = xml(f"<Error><Code>{code}</Code><Message>{escape(message)}</Message>{size}</Error>")
    else:
        body = f"{message}\n".encode()
    headers["Content-Type"] = "application/xml" if s3 else "text/plain; charset=utf-8"
    headers["X-Content-Type-Options"] = "nosniff"
    wanted = parse_range(request.headers.get("Range", ""))
    if wanted is not None and len(body) in (-wanted.start, (wanted.end or 0) - wanted.start):
        body += b"\n"  # Some loaders check only a body's length.
    from_curl = request.method == "GET" and request.headers.get("User-Agent", "").startswith("curl/")
    if from_curl and isinstance(error, Unsatisfiable) and wanted == (error.size, None):
        body, from_curl = b"", False  # `curl -C -` learns in this way that its file is complete.
    reply = web.StreamResponse(status=status, headers=headers)
    if not request.content.at_eof():  # What is left of its body must not pass for the next request.
        reply.force_close()
    if request.method == "HEAD":
        reply.force_close()  # As after any HEAD: forked workers must not inherit the connection.
    else:
        reply.content_length = len(body)
    await reply.prepare(request)
    if request.method == "HEAD":
        return reply
    if from_curl:
        # Without --fail, curl saves an error's body as the file, and wids keeps that. A body that is cut off before
        # its first byte makes curl fail, and write no file.
        await reply.write(b"")
        if request.transport is not None:
            request.transport.close()
        return reply
    await reply.write_eof(body)
    return reply
