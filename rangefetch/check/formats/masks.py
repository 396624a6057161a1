"""OLMo's label masks: one bare bool for each token."""

from rangefetch.check.formats import Claim
from rangefetch.check.subject import Subject
from rangefetch.corpus import locations
from rangefetch.corpus.shards import OlmoMask
from rangefetch.errors import Error
from rangefetch.parsers import npy


def claim(subject: Subject) -> Claim:
    return Claim.INDEX if isinstance(subject.shard.facts, OlmoMask) else Claim.NONE


def check(subject: Subject) -> None:
    mask = subject.shard.facts
    assert isinstance(mask, OlmoMask)
    subject.format = "label mask"
    if subject.head.startswith(npy.MAGIC):
        advice = "Every label would shift. Write the array with `tofile`, not with `np.save`."
        return subject.error("unexpected-header", "byte 0", "bare bools", "a .npy header", advice)
    if (largest := max(subject.head)) > 1:
        advice = "Check that label_mask_paths names masks, and that they were written as bool."
        subject.error("wrong-dtype", f"byte {subject.head.index(largest):,}", "0 or 1", largest, advice)
    try:
        tokens = subject.context.store.size(mask.tokens) // mask.item_size
    except Error:
        return subject.unchecked("its token file", "none to read", "Its size was not compared.")
    if subject.size != tokens:
        # OLMo itself compares only the numbers of instances.
        same = subject.size // mask.sequence_length == tokens // mask.sequence_length
        (subject.warn if same else subject.error)(
            "wrong-size",
            "",
            f"{tokens:,} bytes, one for each token of {locations.show(mask.tokens)}",
            subject.size,
            "Check that paths and label_mask_paths are in the same order, and that neither is truncated.",
        )
    return None
