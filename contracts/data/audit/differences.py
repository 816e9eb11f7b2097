"""Parts that have another dtype, size or scale in the data that is audited against."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tensor_contracts.data.audit.profile import ZERO, Part, Profile
from tensor_contracts.data.audit.remarks import Sign, count_of
from tensor_contracts.data.audit.splits import OTHER

_CHANCE = 1e-5
_LEAST_SAMPLES = 8


def differences(ours: Profile, theirs: Profile) -> Iterator[Sign]:
    """Parts that have another dtype, size or scale in the other data."""
    for trail, own in ours.parts.items():
        other = theirs.parts.get(trail)
        if other is None or not own.looks or not other.looks or own.role == "id":
            continue
        for kind, differ in (("dtype", _dtypes), ("size", _shapes), ("scale", _ranges)):
            if pair := differ(own, other):
                words = f"{own.path} has the {kind} {pair[0]} here, but {pair[1]}"
                yield Sign(kind, f"{words} in {OTHER}.")


def _dtypes(own: Part, other: Part) -> tuple[str, str] | None:
    pair = own.commonest("dtype"), other.commonest("dtype")
    return pair if pair[0] != pair[1] and "list" not in pair else None


def _shapes(own: Part, other: Part) -> tuple[str, str] | None:
    """An axis differs only if it has one size in each, and in more samples than chance explains."""
    if {"list", "text"} & {own.commonest("dtype"), other.commonest("dtype")}:
        return None
    a, b = (part.shapes.get(part.commonest("rank"), ()) for part in (own, other))
    fewest = min(count_of(part.looks.values()) for part in (own, other))
    fixed = [(m, n) for m, n in zip(a, b, strict=False) if m is not None and n is not None]
    if len(a) == len(b) and (fewest < 2 or all(m == n for m, n in fixed)):
        return None
    if len(a) == len(b) and _is_crop(fixed):
        return None
    first, second = (" ".join("_" if n is None else str(n) for n in shape) for shape in (a, b))
    return f"[{first}]", f"[{second}]"


def _is_crop(sizes: list[tuple[int, int]]) -> bool:
    """Whether one side is smaller as a random crop is: on two axes, or by far on a long one."""
    unlike = [(ours, theirs) for ours, theirs in sizes if ours != theirs]
    if not all(8 <= ours < theirs for ours, theirs in unlike):
        return False
    return len(unlike) > 1 or all(32 <= ours <= theirs / 1.5 for ours, theirs in unlike)


def _ranges(own: Part, other: Part) -> tuple[str, str] | None:
    """Nearly all samples of one are several times larger; or only one has negative values."""
    is_image = own.commonest("rank") >= 2 and not own.is_target
    if not (is_image or all("float" in part.commonest("dtype") for part in (own, other))):
        return None
    if own.role in ("mask", "other"):
        return None
    seen = [_magnitudes(part) for part in (own, other)]
    is_large = own.commonest("size_bits") > 5
    if min(count for *_, count in seen) < (2 if is_large else _LEAST_SAMPLES):
        return None
    (low_a, high_a, signed_a, count_a), (low_b, high_b, signed_b, count_b) = seen
    if _is_one_trend(own, other):
        return None
    is_apart = max(low_a - high_b, low_b - high_a) >= 3
    sizes = [_typical(part, "mean_size") for part in (own, other)]
    if is_apart and all(sizes):  # an erased patch or a spike moves only the extremes
        is_apart = max(sizes) >= 3 * min(sizes)
    signed, unsigned = (signed_a, count_b) if own.low < 0 else (signed_b, count_a)
    is_shifted = (
        (own.low < 0) != (other.low < 0)
        and signed >= 0.25
        and (1 - min(signed, 0.999)) ** unsigned < _CHANCE
        and _was_centred(*sorted((own, other), key=lambda part: part.low))
    )
    if is_apart or is_shifted:
        return f"{own.low:.4g} to {own.high:.4g}", f"{other.low:.4g} to {other.high:.4g}"
    return None


def _typical(part: Part, field: str) -> float:
    """The mean of this field of `Glimpse`; 0 for a part that is a single number."""
    return float(sum(getattr(one, field) for one in part.glimpses) / max(len(part.glimpses), 1))


def _wanders(part: Part) -> bool:
    """Whether a sample covers little of the range of all, as a window on a series does."""
    return _typical(part, "spread") < (part.high - part.low) / 4


def _is_one_trend(own: Part, other: Part) -> bool:
    """Whether the values of one side start about where those of the other end."""
    lower, upper = sorted((own, other), key=lambda part: part.low)
    width, overlap = lower.high - lower.low, lower.high - upper.low
    meets = overlap >= -width / 2 and (overlap <= width / 4 or 0 < lower.high / 4 <= upper.low)
    return meets and _wanders(lower)


def _was_centred(signed: Part, unsigned: Part) -> bool:
    """Normalising moves the mean. Noise and erased patches give negative values, but leave it."""
    if _wanders(signed) or not unsigned.glimpses:
        return False
    before, after = (_typical(part, "mean") for part in (unsigned, signed))
    error = math.hypot(
        *(
            np.std([one.mean for one in part.glimpses]) / math.sqrt(len(part.glimpses))
            for part in (signed, unsigned)
        )
    )
    return abs(after - before) > max(before / 2, 3 * error)


def _magnitudes(part: Part) -> tuple[int, int, float, int]:
    """The magnitudes between which most samples lie, the share with a negative, and their count."""
    looks = sorted(
        (look.magnitude, look.negative, members.count)
        for look, members in part.by_look()
        if look.magnitude > ZERO
    )
    if not looks:
        return 0, 0, 0.0, 0
    magnitudes, negative, counts = np.array(looks).T
    total = int(counts.sum())
    low, high = magnitudes[np.searchsorted(counts.cumsum(), [0.1 * total, 0.9 * total])]
    return int(low), int(high), float(counts @ negative / total), total
