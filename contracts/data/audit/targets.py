"""Looking into one sample's labels, mask or boxes. `oddities` weighs all the verdicts."""

from __future__ import annotations

from typing import Any

import numpy as np

from tensor_contracts.data.audit.roles import Role, name_in, role_of
from tensor_contracts.observe.layouts import Piece

IGNORED = -100
_MAX_PIXELS = 4096
_LEAST_SIDE = 4
_ROUNDING = 1e-4
_OF_COCO = {"area", "iscrowd", "category_id", "bbox_mode", "format", "box_format"}


def verdict_on(role: Role, piece: Piece, pieces: list[Piece]) -> str:
    """A word for what this array shows, or none. `pieces` are all those of its sample."""
    _, values, span, _ = piece
    assert span is not None
    kind = values.dtype.kind
    if span[0] == span[1] == IGNORED:
        return "ignored"
    if values.shape[-1] == 4 and values.ndim <= 3 and role != "mask" and kind in "fiu":
        if role == "boxes":
            return _named_boxes(piece, pieces)
        if sides := _sides_of_image(pieces, values):
            return _unnamed_boxes(values.reshape(-1, 4), span[0], span[1], sides)
    if kind == "f" and values.ndim >= 2 and role != "boxes":
        return _mask(role == "mask", piece, pieces)
    if kind in "iu" and role == "labels":
        return _against_tokens(piece, pieces)
    return ""


def _sides_of_image(pieces: list[Piece], besides: Any) -> tuple[int, int] | None:
    """The height and width of the sample's first image, with its channels first or last."""
    for _, values, _, _ in pieces:
        if type(values) is np.ndarray and values is not besides and values.ndim >= 2:
            shape = values.shape
            if len(shape) > 2 and shape[-1] <= _LEAST_SIDE:
                shape = shape[:-1]
            if min(shape[-2:]) > _LEAST_SIDE:
                return shape[-2], shape[-1]
    return None


def _against_tokens(piece: Piece, pieces: list[Piece]) -> str:
    """Whether the labels are "aligned" with `input_ids`, "shifted" by one, or "unrelated"."""
    trail, labels = piece[:2]
    beside = (one for one in pieces if one[0][:-1] == trail[:-1] and one[2] is not None)
    tokens = next((one[1] for one in beside if role_of(one[0]) == "tokens"), None)
    if type(tokens) is not np.ndarray or tokens.shape[:-1] != labels.shape[:-1]:
        return ""
    length = min(tokens.shape[-1], labels.shape[-1])
    counts = labels[..., :length] != IGNORED
    unlike = counts & (labels[..., :length] != tokens[..., :length])
    if not unlike.any():
        return "aligned"
    length = min(tokens.shape[-1] - 1, labels.shape[-1])
    like_next = labels[..., :length] == tokens[..., 1 : length + 1]
    # The last label of a padded row is a token that its input no longer has.
    if np.count_nonzero(counts[..., :length] & ~like_next) > labels.size // labels.shape[-1]:
        return "unrelated"
    return "shifted" if np.count_nonzero(unlike[..., :length] & like_next) >= 3 else ""


def _mask(named: bool, piece: Piece, pieces: list[Piece]) -> str:
    """Whether a map of classes is "whole", "divided" by 255, or "smooth", or has "blended" edges.

    They are only "softened" where the map may be a matte.
    """
    _, values, span, _ = piece
    assert span is not None
    low, high = span[:2]
    sides = [size for size in values.shape if size > 1]
    if len(sides) < 2 or min(sides[-2:]) < _LEAST_SIDE or high > 300 or low < -high / 4:
        return ""
    if not named:
        is_batch = any(np.ndim(one[1]) > 3 for one in pieces if type(one[1]) is np.ndarray)
        one_map = sides[-2:] if is_batch and len(sides) == 3 and len(values) > 1 else sides
        if _sides_of_image(pieces, values) != tuple(one_map):
            return ""
    if values.size > _MAX_PIXELS and (values == np.rint(values)).all():
        return "whole"
    pixels = values.ravel()[:: values.size // _MAX_PIXELS | 1].astype(np.float32, copy=False)
    nearest = np.rint(pixels)
    is_whole = np.abs(pixels - nearest) < _ROUNDING * max(high, 1)
    whole = np.count_nonzero(is_whole)
    if whole == len(pixels):
        return "whole"
    if (
        high <= 1
        and low >= 0
        and _is_divided(pixels[~is_whole] * 255, _sides_of_image(pieces, values))
    ):
        return "divided"
    if named and high >= 1.5 and low >= 0 and _sides_of_image(pieces, values):
        return "blended"
    # Regions of one class stay whole, and only their edges blend. A depth map has no such regions.
    inside = np.count_nonzero(is_whole & (nearest > 0))
    if whole < len(pixels) / 3 or inside < max((len(pixels) - whole) / 8, 2):
        return "smooth"
    if not named and not 1.5 <= high < 254.5:
        return "softened"
    return "blended" if named or _has_regions(values, nearest[is_whole]) else "smooth"


def _is_divided(classes: Any, image: tuple[int, int] | None) -> bool:
    """Whether the fractions of a map, times 255, are a few small whole numbers."""
    if image is None or classes.max() > 64 or abs(classes[0] - round(classes[0])) > 1e-3:
        return False
    distinct = np.unique(classes)
    return len(distinct) <= 8 and bool((np.abs(distinct - np.rint(distinct)) < 1e-3).all())


def _has_regions(values: Any, whole: Any) -> bool:
    """Whether flat regions meet at thin edges. A clipped depth map is flat only at its two ends.

    `whole` are the whole numbers among some of its pixels.
    """
    classes, counts = np.unique(whole, return_counts=True)
    classes = classes[counts >= max(2, len(whole) / 100)]
    if len(classes) != 2:
        return len(classes) > 2
    if values.max() > classes[1] * (1 + _ROUNDING):  # a bicubic resize overshoots, and no clip does
        return True
    plane = values.squeeze()
    plane = plane.reshape(-1, plane.shape[-1])
    low, high = (np.abs(plane - one) < _ROUNDING * classes[1] for one in classes)
    if np.count_nonzero(high[:, 1:] & high[:, :-1]) < np.count_nonzero(high) / 2:
        return False
    edges, reach = ~(low | high), max(3, min(plane.shape[-2:]) // 32)
    between = _near(low, reach) & _near(high, reach) & edges
    return bool(np.count_nonzero(between) * 2 >= np.count_nonzero(edges))


def _near(region: Any, reach: int) -> Any:
    """The pixels that have some of `region` within `reach` in their row or column."""
    near = region.copy()
    for step in range(1, reach + 1):
        for target, source in ((near, region), (near.T, region.T)):
            target[step:] |= source[:-step]
            target[:-step] |= source[step:]
    return near


def _is_inverted(boxes: Any) -> bool:
    return bool((boxes[..., 2:] < boxes[..., :2]).any())


def _named_boxes(piece: Piece, pieces: list[Piece]) -> str:
    """Whether the boxes are "corners", "flat", "inverted", or "centred" as YOLO's are."""
    trail, boxes, span, _ = piece
    assert span is not None
    if (boxes[..., 2:] > boxes[..., :2]).all():
        return "corners"
    beside = {name_in(one[0]) for one in pieces if one[0][:-1] == trail[:-1]}
    if name_in(trail).startswith("bbox") and beside & _OF_COCO:
        return ""
    if not _is_inverted(boxes):  # a box with neither width nor height is padding
        is_equal = boxes[..., 2:] == boxes[..., :2]
        return "flat" if (is_equal[..., 0] != is_equal[..., 1]).any() else "corners"
    if span[1] <= 1:
        centres, half = boxes[..., :2], boxes[..., 2:] / 2
        if (np.abs(centres - 0.5) + half <= 0.51)[half > 0].all():
            return "centred"
    return "inverted"


def _unnamed_boxes(boxes: Any, low: float, high: float, sides: tuple[int, int]) -> str:
    """Four numbers beside an image are taken for boxes only if they lie inside it."""
    side = max(sides)
    if low < 0 or high > side:
        return "outside"
    if not _is_inverted(boxes):
        return "corners"
    ends = boxes[:, :2].astype(float) + boxes[:, 2:]
    if (ends > np.array(sides[::-1]) + 1).any():
        return "swapped"
    # A few small integers are more likely the characters of a captcha.
    may_be_classes = boxes.dtype.kind != "f" and len(boxes) == 1 and high < 10
    return "sized far" if ends.max() >= 0.7 * min(sides) and not may_be_classes else "sized"
