"""What each axis of a tensor most likely is, by its rank, its dtype and what the code calls it.

A role gives an axis its usual name, and keeps it from being tied to one that only happens to have
the same size. It is never the ground for a tie on its own.
"""

from __future__ import annotations

import re

from tensor_contracts.infer.sizes.drafts import TensorDraft
from tensor_contracts.observe.axes import customary_names

BATCH, LENGTH, WIDTH, CLASSES, COUNT = "b", "t", "d", "classes", "count"
SOURCE_LENGTH, KEY_LENGTH, SOURCE_WIDTH = "s", "keys", "d_source"
LENGTHS = (LENGTH, SOURCE_LENGTH, KEY_LENGTH)
WIDTHS = (WIDTH, SOURCE_WIDTH, CLASSES, "c")


def _words(alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"(?i)(^|_)({alternatives})s?(_|\d|$)")


_NO_BATCH = _words(
    "w|weight|kernel|bias|table|matrix|codebook|center|centroid|anchor|prototype|mean|std|gamma|"
    "beta|freq|causal|attn_mask|tgt_mask|(last|next|final|bootstrap)_(value|done)"
)
_SOURCE = _words("memory|context|ctx|enc|encoder|encoded|src|source|cond|prompt|past|cache")
_KEYS = _words("k|v|kv|key|value")
_SCORES = _words("mask|attn|attention|att")
_IN_HEADS = _words("q|k|v|query|key|value|mask|score|attn|attention|head")
_CLASSES = _words("logit|score|prob|probabilitie|log_prob|classifier|lm_head|one_?hot")
_IMAGE = _words("img|image|pixel|picture|frame")
_TARGETS = _words("label|target|tgt|decoder")
_TRANSLATES = re.compile(r"(?i)seq2seq|ConditionalGeneration|translat")
_BOXES = _words("b?box|b?boxe")


def has_no_batch(tensor: TensorDraft, label: str) -> bool:
    """Whether it is a weight, a table or the like, whose first axis counts no samples."""
    is_square = len({tuple(axis.sizes.values()) for axis in tensor.axes}) == 1
    is_named_so = _NO_BATCH.search(label) or (label == "src_mask" and is_square)
    is_named_so = is_named_so and len(tensor.axes) <= 2 and not tensor.is_result
    return bool(is_named_so or tensor.has_mark("weight"))


def is_of_boxes(tensor: TensorDraft, label: str) -> bool:
    return bool(_BOXES.search(label) and tensor.axes and {*tensor.axes[-1].sizes.values()} == {4})


def roles_of(tensor: TensorDraft, label: str, is_sample: bool, company: set[str]) -> list[str]:
    """A role for each axis. `company` is what `company_of` gave."""
    rank = len(tensor.axes)
    if tensor.is_length:
        return [COUNT]
    if rank == 0 or has_no_batch(tensor, label):
        return ["n"] * (rank - 1) + ["n" if tensor.is_whole else WIDTH] * min(rank, 1)
    shape = list(tensor.seen[0][1].sizes)[-rank:]
    looks_so = customary_names(shape)[0] and (is_sample or tensor.run)
    is_image = looks_so or (rank == 3 and _IMAGE.search(label))
    is_image = is_image or ("one image" in company and rank == 2 and _is_a_map(tensor, label))
    is_single = is_sample or tensor.run or is_image or (tensor.is_in_each and rank < 3)
    if is_single:
        return _of_a_sample(tensor, label, shape, company)
    return [BATCH, *_of_a_sample(tensor, label, shape[1:], company)]


def _is_a_map(tensor: TensorDraft, label: str) -> bool:
    """Whether it may hold a label for each pixel of an image beside it."""
    return tensor.is_whole or "mask" in label


def _of_a_sample(tensor: TensorDraft, label: str, shape: list[int], company: set[str]) -> list[str]:
    is_input = "translation" in company and not (_TARGETS.search(label) or label == "return")
    is_source = bool(_SOURCE.search(label)) or (is_input and len(shape) == 1 and tensor.is_whole)
    length = SOURCE_LENGTH if is_source else KEY_LENGTH if _KEYS.search(label) else LENGTH
    width = CLASSES if _CLASSES.search(label) else SOURCE_WIDTH if is_source else WIDTH
    is_scores = _SCORES.search(label) or ("heads" in company and "score" in label)
    is_scores = is_scores and not re.search("out|states", label)
    scores = [LENGTH, SOURCE_LENGTH if is_source else KEY_LENGTH]
    if is_of_boxes(tensor, label):
        return ["n"] * len(shape)
    if len(shape) == 1:
        if tensor.is_in_each and tensor.is_whole:
            return ["n"]
        if "mask" in label and "keys" in company and not is_source:
            return [KEY_LENGTH]
        return [length if tensor.is_whole or "mask" in label else width]
    if len(shape) == 2:
        if "images" in company and _is_a_map(tensor, label):
            return ["h", "w"]
        return scores if is_scores else [length, "n" if tensor.is_whole else width]
    if len(shape) == 3:
        is_in_heads = "heads" in company or _IN_HEADS.search(label)
        if is_in_heads and "images" not in company and not _IMAGE.search(label):
            return ["heads", *(scores if is_scores else [length, WIDTH])]
        return _of_an_image(tensor, label, shape)
    if len(shape) == 4:
        image = _of_an_image(tensor, label, shape[1:])
        return [LENGTH, *image] if image[-1] == "c" else ["c", LENGTH, "h", "w"]
    return ["n"] * len(shape)


def _of_an_image(tensor: TensorDraft, label: str, shape: list[int]) -> list[str]:
    has_colours = shape[-1] == 3 or tensor.is_whole or _IMAGE.search(label)
    if tensor.has_mark("channels last") or (
        has_colours and shape[-1] in (1, 3, 4) and shape[0] > 4
    ):
        return ["h", "w", "c"]
    return ["c", "h", "w"]


def company_of(
    labels: dict[TensorDraft, str], words: set[str], of_class: set[str], is_sample: bool
) -> set[str]:
    """What the function deals in: "images", "one image", "heads", "keys" and "translation".

    `words` are the names that it uses, and `of_class` those that its class does.
    """
    of_attention = any(_words("head|attn|attention").search(x) for x in (*words, *labels.values()))
    of_attention = of_attention or {"q", "k"} <= words or {"query", "key"} <= words
    given = {one: label for one, label in labels.items() if is_sample or not one.is_result}
    images = [
        one
        for one, label in given.items()
        if len(one.axes) == 4 - is_sample
        if _IMAGE.search(label) or not (of_attention or _IN_HEADS.search(label))
    ]
    has_one = any(len(one.axes) == 3 and _IMAGE.search(label) for one, label in given.items())
    translates = {"encoder", "decoder"} <= of_class or any(map(_TRANSLATES.search, of_class))
    found = {
        "images": images or has_one,
        "one image": has_one,
        "heads": of_attention and not images,
        "keys": any(map(_KEYS.search, given.values())),
        "translation": translates and any(map(_TARGETS.search, labels.values())),
    }
    return {word for word, holds in found.items() if holds}
