"""An OLMo-core data mix: lines of `label,path`, relative to a base and with a slot for the tokenizer."""

import re

from rangefetch.check.format import Format
from rangefetch.corpus import Shard, locations
from rangefetch.corpus.first_page import FirstPage, named_as_data
from rangefetch.corpus.format import Claim, Document
from rangefetch.corpus.text import at_line, lines
from rangefetch.errors import Invalid
from rangefetch.formats.olmo.files import OlmoTokens, check_tokens
from rangefetch.urls import redact

_SLOT = "{TOKENIZER}"
_LINE = re.compile(r'"?([^,;\t":]*+)"? *+[,;\t] *+"?([^,;"\x00-\x1f]++)"?[\s,;]*')
_DOLMA2 = "allenai/dolma2-tokenizer"
_NEOX = "allenai/gpt-neox-olmo-dolma-v1_5"

_FOLDERS = (
    (r"(v3-small|c4)-ppl-validation", {_NEOX: "gptneox20b", _DOLMA2: "dolma2-tokenizer"}),
    (r"code-fresh-ppl-validation", {_DOLMA2: "dolma2-tokenizer"}),
    (r"OLMo-mix-0625", {"allenai/dolma2-tokenizer-sigdig": "dolma2-tokenizer-sigdig"}),
    (r"OLMo-(mix-\d+-official|midtraining-.*|longmino-.*)", {_DOLMA2: "allenai/dolma3-tokenizer"}),
    (r"OLMoE?-mix-.*|dolma17", {_NEOX: "gpt-neox-olmo-dolma-v1_5"}),
)
"""The published mixes that keep a tokenizer's files under another name. The first match decides."""


def _recognise(page: FirstPage) -> Claim:
    if not page.lines or named_as_data(page.name) or not (page.plain or page.binary):
        return Claim.NONE
    has_slot = page.plain and any(_SLOT in line for line in page.lines[:3])
    return Claim.CONTENT if has_slot or 2 * sum(map(_is_line, page.lines)) >= len(page.lines) else Claim.NONE


def _read(document: Document) -> None:
    base, tokenizer = document.options.get("mix_base"), document.options.get("tokenizer")
    if base is None:
        raise Invalid(
            "it is an OLMo-core mix, whose paths are relative. "
            "Say where they start with --mix-base, such as https://olmo-data.org."
        )
    folder = locations.locate(base.strip())
    slot = None if tokenizer is None else _slot_value(locations.base_name(document.location), tokenizer.strip())
    paths: list[str] = []
    for number, line in lines(document.text):
        with at_line(number):
            if paths or re.sub(r'[\s"]', "", line).lower() != "label,path":
                paths.append(locations.inside(folder, _parse_line(line, slot)))
    document.builder.add(Shard(path, facts=OlmoTokens(), source=document.location) for path in paths)


def _is_line(line: str) -> bool:
    match = _LINE.fullmatch(line)
    return match is not None and (_SLOT in match[2] or match[2].endswith(".npy")) and "{" not in match[1]


def _slot_value(file_name: str, tokenizer: str) -> str:
    """What OLMo-core puts in the slot, for the mix in this file."""
    stem = file_name.removesuffix(".txt")
    renamed = next((names for pattern, names in _FOLDERS if re.fullmatch(pattern, stem)), {})
    return renamed.get(tokenizer, tokenizer)


def _parse_line(line: str, slot: str | None) -> str:
    """The path on one line, relative to the base."""
    match = _LINE.fullmatch(line)
    if match is None or _SLOT in match[1]:
        raise Invalid(f"'{redact(line[:200])}' is not of the form label,path")
    path = match[2].strip()
    if _SLOT in path and slot is None:
        raise Invalid(f"the path has a {_SLOT} slot. Fill it with --tokenizer, such as {_DOLMA2}.")
    return path.replace(_SLOT, slot or "")


FORMAT = Format(recognise=_recognise, read=_read, check_listed={OlmoTokens: check_tokens})
