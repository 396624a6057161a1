"""Checksums as stores send them, and damage that only a checksum can show."""

import base64
import hashlib

import anycrc

_CRCS = {"crc32": ("CRC32-ISO-HDLC", 4), "crc32c": ("CRC32-ISCSI", 4), "crc64nvme": ("CRC64-NVME", 8)}


def checksum(name, data):
    if name in _CRCS:
        model, width = _CRCS[name]
        return base64.b64encode(anycrc.Model(model).calc(data).to_bytes(width, "big")).decode()
    return base64.b64encode(hashlib.new(name, data).digest()).decode()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def flip_in_object(at, times=None):
    """A fault: one wrong bit at this offset of the object, in every reply that has it, or in the first `times`."""
    met = []

    def fault(request, reply):
        if request.method != "GET" or reply.status not in (200, 206):
            return
        first = request.span(1 << 62)[0] if reply.status == 206 else 0
        if first <= at < first + len(reply.body) and len(met) != times:
            met.append(request)
            reply.body = flipped(bytes(reply.body[0 : len(reply.body)]), at - first)

    fault.met = met
    return fault
