"""An fsspec protocol, installed by being on PYTHONPATH: local files, with faults that files in `control` switch on."""

from pathlib import Path

from fsspec.implementations.local import LocalFileSystem


class FlakyFileSystem(LocalFileSystem):
    protocol = "flaky"

    def __init__(self, control, **options):
        super().__init__(**options)
        self._control = Path(control)
        self._session = (self._control / "session").read_text()

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("flaky://"))

    def cat_file(self, path, start=None, end=None, **options):
        if (self._control / "session").read_text() != self._session:
            raise PermissionError("the session has expired")
        data = super().cat_file(path, start, end)
        if (cut := self._control / "cut").exists():
            cut.unlink()
            return data[:100]
        if (replacement := self._control / "replacement").exists():  # Half of the bytes are of each version.
            replacement.replace(path)
            return data[: len(data) // 2] + super().cat_file(path, start, end)[len(data) // 2 :]
        return data
