"""Telling sequential readers from random ones, with no I/O.

A reader counts as sequential after three reads in a row that each begin where the last one ended. It needs one
more for every two stray reads between them, since a random reader of a small object makes short runs by chance. Its
window is then a few times what it has read so far. A client that reads cached pages directly is seen only when it
catches up, so a read anywhere inside the window counts as following on.
"""

from dataclasses import dataclass

_STREAMS = 4  # Sequential readers told apart in one object.
_LEAST_RUN = 48 * 1024


@dataclass(slots=True)
class ReadStream:
    start: int
    end: int
    run: int = 0
    ahead: int = 0
    strays: int = 0
    """The reads since it began that followed no stream."""


def follow(streams: list[ReadStream], start: int, end: int) -> ReadStream | None:
    """Note a read, and return the stream that it continues."""
    for stream in streams:
        if start == stream.end or stream.end < start <= stream.ahead:
            break
    else:
        for stream in streams:
            stream.strays += 1
        streams.insert(0, ReadStream(start, end))
        del streams[_STREAMS:]
        return None
    streams.remove(stream)
    streams.insert(0, stream)
    stream.end, stream.run = end, stream.run + 1
    return stream


def advise(stream: ReadStream, most: int) -> tuple[int, int] | None:
    """The span to fetch ahead of a stream now, if any. `most` bounds the window."""
    end = stream.end
    if stream.run < 2 + stream.strays / 2 or end - stream.start < _LEAST_RUN:
        return None
    window = min(4 * (end - stream.start), most)
    first, last = max(stream.ahead, end), end + window
    if last - first < max(window // 4, 1):
        return None
    stream.ahead = last
    return first, last
