"""A request as the test origin saw it, and a reply as it will be put on the wire, right or wrong."""

import re
import time
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote


@dataclass
class Request:
    method: str
    target: str
    """Exactly as sent."""
    headers: dict
    """With lower-case names."""
    connection: int = 0
    origin: object = field(default=None, repr=False)
    time: float = field(default_factory=time.monotonic)
    status: int | None = None
    sent: int = 0
    """Body bytes handed to the kernel. Each piece is counted just before it is sent."""
    body: bytes = b""

    @property
    def raw_path(self):
        return re.sub(r"^https?://[^/]*", "", self.target).partition("?")[0]

    @property
    def key(self):
        return unquote(self.raw_path)[1:]

    @property
    def query(self):
        return dict(parse_qsl(self.target.partition("?")[2], keep_blank_values=True))

    def span(self, size):
        """The half-open span that the Range header asks of `size` bytes, or None if there is no header."""
        match = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("range", ""))
        if match is None or not any(match.groups()):
            return None
        first, last = match.groups()
        if not first:
            return max(size - int(last), 0), size
        return int(first), min(int(last) + 1, size) if last else size


@dataclass
class Reply:
    status: int = 200
    headers: dict = field(default_factory=dict)
    """A value of None leaves the header out. Content-Length is added unless it is named here."""
    body: object = b""
    chunked: bool = False
    cut_at: int | None = None
    """Send only this many body bytes; a chunked body then lacks its last chunk."""
    then: str = "keep"
    """What becomes of the connection afterwards: keep, close, reset or stall."""
    raw: bytes | None = None
    """Sent in place of the whole reply."""
    pace: tuple[int, float] | None = None
    """Send so many body bytes, then pause so many seconds."""
    pace_head: bool = False
    delay: float = 0
