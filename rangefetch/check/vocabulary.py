"""Token ids against a vocabulary, and samples against a length."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rangefetch.check.file import CheckedFile
from rangefetch.check.findings import Severity

TOKEN_NAMES = ("tokens", "input_ids", "token_ids")

OUTSIDE = (
    "The embedding lookup fails on these, on a GPU with 'srcIndex < srcSelectDimSize'. "
    "Tokenize with the model's own tokenizer, or enlarge the embedding."
)


def token_columns(names: Sequence[str], integer_arrays: Sequence[int]) -> list[int]:
    """Which columns hold tokens: those named so, or else the only array of integers."""
    named = [at for at, name in enumerate(names) if name.rpartition("/")[2].lower() in TOKEN_NAMES]
    return named or (list(integer_arrays) if len(integer_arrays) == 1 else [])


def arrays(pieces: Iterable[bytes | memoryview], dtype: np.dtype[Any]) -> Iterator[NDArray[Any]]:
    """Bytes as values, without a copy unless a piece ends inside a value."""
    rest = b""
    for piece in pieces:
        data = rest + piece if rest else piece
        count = len(data) // dtype.itemsize
        rest = bytes(data[count * dtype.itemsize :])
        yield np.frombuffer(data, dtype, count)


class Outliers:
    """Counts the ids from `limit` up and below 0, and remembers the first."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.seen = self.count = 0
        self._first = self._largest = 0
        self._place = ""

    def feed(self, values: NDArray[Any], place: Callable[[int], str]) -> None:
        """`place` describes a position in `values`."""
        self.seen += len(values)
        unsigned, limit = values, self.limit
        if values.dtype.kind == "i":  # As unsigned, a negative id is a large one: one pass finds both.
            unsigned = values.view(values.dtype.str.replace("i", "u"))
            limit = min(limit, 1 << (8 * values.itemsize - 1))
        if not len(values) or int(unsigned.max()) < limit:
            return
        outside = unsigned >= limit
        if not self.count:
            at = int(outside.argmax())
            self._first, self._place = int(values[at]), place(at)
        self.count += int(np.count_nonzero(outside))
        self._largest = max(self._largest, int(values.max()))

    def report(self, file: CheckedFile, severity: Severity = Severity.ERROR, advice: str = OUTSIDE) -> None:
        file.tokens += self.seen
        if self.count:
            found = str(self._first)
            if self.count > 1:
                largest = f" (the largest is {self._largest})" if self._largest >= self.limit else ""
                found += f", the first of {self.count:,} such ids{largest}"
            expected = f"token ids from 0 to {self.limit - 1}, for a vocabulary of {self.limit}"
            file.report(severity, "id-outside-vocabulary", self._place, expected, found, advice)


class SampleScan:
    """The checks that the options ask of each sample. A context manager, which reports at its end."""

    def __init__(self, file: CheckedFile) -> None:
        self._file = file
        vocab_size, self._max_length = file.options.vocab_size, file.options.max_length
        self._outliers = None if vocab_size is None else Outliers(vocab_size)
        self._long = self._longest = 0
        self._first = (0, 0)

    def feed(self, sample: int, values: NDArray[Any]) -> None:
        if self._outliers is not None:
            self._outliers.feed(values, lambda at: f"sample {sample:,}, token {at:,}")
        if self._max_length is not None and len(values) > self._max_length:
            self._first = self._first if self._long else (sample, len(values))
            self._long += 1
            self._longest = max(self._longest, len(values))

    def __enter__(self) -> "SampleScan":
        return self

    def __exit__(self, *details: object) -> None:
        if self._outliers is not None:
            self._outliers.report(self._file)
        if self._long:
            sample, length = self._first
            more = f", the first of {self._long:,} such samples (the longest has {self._longest})"
            self._file.error(
                "sample-too-long",
                f"sample {sample:,}",
                f"at most {self._max_length} tokens",
                f"{length}{more if self._long > 1 else ''}",
                "Positions past the model's limit fail on a GPU with 'srcIndex < srcSelectDimSize'. "
                "Set the loader's max_seq_len to the model's limit, or write shorter samples.",
            )
