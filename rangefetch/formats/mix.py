"""An OLMo-core data mix: lines of `label,path`, relative to a base and with a slot for the tokenizer."""

import re

from rangefetch.errors import Invalid
from rangefetch.urls import redact

SLOT = "{TOKENIZER}"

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


def is_line(line: str) -> bool:
    match = _LINE.fullmatch(line)
    return match is not None and (SLOT in match[2] or match[2].endswith(".npy")) and "{" not in match[1]


def slot_value(file_name: str, tokenizer: str) -> str:
    """What OLMo-core puts in the slot, for the mix in this file."""
    stem = file_name.removesuffix(".txt")
    renamed = next((names for pattern, names in _FOLDERS if re.fullmatch(pattern, stem)), {})
    return renamed.get(tokenizer, tokenizer)


def parse_line(line: str, slot: str | None) -> str:
    """The path on one line, relative to the base."""
    match = _LINE.fullmatch(line)
    if match is None or SLOT in match[1]:
        raise Invalid(f"'{redact(line[:200])}' is not of the form label,path")
    path = match[2].strip()
    if SLOT in path and slot is None:
        raise Invalid(f"the path has a {SLOT} slot. Fill it with --tokenizer, such as {_DOLMA2}.")
    return path.replace(SLOT, slot or "")
