"""What a part of a sample is for, as far as its name and its place say."""

from __future__ import annotations

import re
from typing import Literal

from tensor_contracts.backends.leaves import Trail

Role = Literal["id", "tokens", "labels", "target", "mask", "boxes", "other", "none"]
"""
id       tells samples apart, and is no part of their content
tokens   `input_ids`
labels   `labels`, which a Hugging Face model shifts by itself
target   has another name of a target, or stands behind the first item of a tuple
mask     a class for each pixel
boxes    boxes of no stated format
other    is known to be none of these, as a depth map or an attention mask is
none     nothing is known
"""

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_IDS = {"id", "idx", "index", "uid", "guid", "uuid", "key", "path", "file", "filename", "filepath"}
_OF_A_SAMPLE = {"sample", "example", "row", "record", "image", "img", "file"}
_OF_A_FILE = {"path", "file", "filename", "filepath", "image", "img"}
_OTHER = {
    *("alpha", "matte", "soft", "smooth", "prob", "probs", "weight", "weights", "ratio", "loss"),
    *("depth", "disparity", "density", "heatmap", "heat", "flow", "distance", "saliency"),
    *("attention", "attn", "pad", "padding", "position", "positions", "type", "special", "length"),
    *("xywh", "cxcywh", "ltwh", "coco", "yolo", "delta", "deltas", "offset", "offsets", "count"),
}
_BOXES = {"box", "boxes", "bbox", "bboxes", "xyxy", "rois"}
_MASKS = {"mask", "masks", "seg", "segmap", "segmentation", "trimap", "semantic", "labelmap"}
_TARGETS = {"label", "labels", "target", "targets", "y", "class", "classes", "category", "cls"}
_TARGETS |= {"gt", "annotation", "truth", "lbl", "categories", "tag", "tags"}
_TARGETS |= {"intent", "sentiment", "emotion", "genre", "species", "digit", "diagnosis"}


def name_in(trail: Trail) -> str:
    """The last key that is text, in lower case with `_` between its words."""
    name = next((key for _, key in reversed(trail) if isinstance(key, str)), "")
    return "_".join(_WORD.findall(name)).lower()


def names_a_file(trail: Trail) -> bool:
    """Whether an id stands for data that the sample may not hold yet, as `image_path` does."""
    return not _OF_A_FILE.isdisjoint(name_in(trail).split("_"))


def role_of(trail: Trail) -> Role:
    name = name_in(trail)
    words = set(name.split("_"))
    if not name:
        return "target" if len(trail) == 1 and type(trail[0][1]) is int and trail[0][1] else "none"
    if name == "file_name" or (words & _IDS and words <= _IDS | _OF_A_SAMPLE):
        return "id"
    if name in ("input_ids", "input_id"):
        return "tokens"
    if name in ("labels", "label", "label_ids"):
        return "labels"
    if words & _OTHER:
        return "other"
    if words & _BOXES:
        return "target" if words & _TARGETS - {"gt", "target"} else "boxes"
    if words & _MASKS or name == "label_map":
        return "mask"
    return "target" if words & _TARGETS else "none"
