"""Tars for tests, written by `tarfile`."""

import io
import tarfile


def entry(name, kind=tarfile.REGTYPE, link="", **pax):
    info = tarfile.TarInfo(name)
    info.type, info.linkname, info.pax_headers = kind, link, pax
    return info


def archive(members, format=tarfile.PAX_FORMAT, **options):
    """`members` holds (name or entry, bytes) pairs, or maps names to bytes."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format, encoding="utf-8", **options) as tar:
        for info, data in members.items() if isinstance(members, dict) else members:
            info = entry(info) if isinstance(info, str) else info
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file.getvalue()
