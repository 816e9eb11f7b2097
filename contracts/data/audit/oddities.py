"""The rules that warn of odd contents. Each is narrow, since a false alarm is worse than a miss."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from tensor_contracts.data.audit.causes import one_line
from tensor_contracts.data.audit.profile import ZERO, Look, Part, Profile
from tensor_contracts.data.audit.remarks import Members, Sign, count_of, listed, sign
from tensor_contracts.data.audit.roles import name_in
from tensor_contracts.data.audit.targets import IGNORED
from tensor_contracts.observe.axes import is_rare

_LEAST_SAMPLES = 20  # below this, nothing is known of what is usual
_VOID = 255  # the usual label of the pixels that count for nothing
_PLACEHOLDERS = {99, 999, 9999, 99999, 255, 2**15 - 1, 2**16 - 1, 2**31 - 1}  # for "no class"


def of_profile(profile: Profile) -> Iterator[Sign]:
    parts = [part for part in profile.parts.values() if part.looks and part.role != "id"]
    inputs = [part for part in parts if not part.is_target and part.role != "other"]
    if any(name_in(part.trail) == "instruction" for part in inputs):  # which may need no input
        inputs = [part for part in inputs if name_in(part.trail) not in ("input", "context")]
    main = max(inputs, key=lambda part: part.commonest("size_bits"), default=None)
    has_tokens = any(part.role == "tokens" for part in parts)
    sizes: dict[tuple[Any, ...], Sign] = {}
    for part in parts:
        yield from _scale(part)
        yield from _divided_twice(part)
        if not (has_tokens and part.commonest("size_bits") > 1):
            yield from _stray_labels(part)
        yield from of_targets(part)
        if not part.is_item:  # parts of one length are empty or huge together, which is said once
            for found in (*_empty(part, part is main), *_huge(part, part is main)):
                sizes.setdefault((found.kind, *found.positions), found)
    yield from sizes.values()


def _where(part: Part, test: Callable[[Look], object]) -> list[Members]:
    return [members for look, members in part.by_look() if test(look)]


def _scale(part: Part) -> Iterator[Sign]:
    """Images in 0 to 255 and in 0 to 1, with none in between."""
    rank, size_bits = part.commonest("rank"), part.commonest("size_bits")
    if part.role in ("mask", "boxes", "other") or size_bits < (4 if rank > 1 else 7):
        return
    bright = _where(part, lambda look: 6 <= look.magnitude <= 8 and not look.negative)
    small = _where(part, lambda look: ZERO < look.magnitude <= (3 if look.negative else 1))
    fractional = _where(part, lambda look: ZERO < look.magnitude <= 3 and look.fractional)
    many, few = count_of(bright), count_of(small)
    between = count_of(_where(part, lambda look: look.magnitude > ZERO)) - many - few
    if not many or not few or count_of(fractional) * 2 < few:
        return
    if many <= few and not between:
        usual = "near 0" if part.low < 0 else "in 0 to 1"
        words = f"{part.path} is in 0 to 255, but in the other samples it is {usual}."
        yield sign("scale", f"{words} Was it not divided by 255?", bright)
    elif many > few and is_rare(between, many):
        if not _where(part, lambda look: 2 <= look.magnitude <= 3 and not look.negative):
            own = "near 0" if part.low < 0 else "in 0 to 1"
            words = f"{part.path} is {own}, but in the other samples it is in 0 to 255."
            yield sign("scale", f"{words} Was it scaled already?", small)


def _divided_twice(part: Part) -> Iterator[Sign]:
    """Colour images in 0 to 1/255: all of them, or a few with no dark images in between."""
    shape = part.shapes.get(3)
    if part.role != "none" or not shape or 3 not in (shape[0], shape[2]) or part.low < 0:
        return
    tiny = _where(part, lambda look: -9 <= look.magnitude <= -7)
    usual = count_of(_where(part, lambda look: 0 <= look.magnitude <= 1))
    dark = _where(part, lambda look: ZERO < look.magnitude < -9 or -7 < look.magnitude < -2)
    is_all = 0.98 < part.high * 255 < 1.0001
    is_slip = part.high <= 1 and not dark and is_rare(count_of(tiny), usual)
    if tiny and (is_all or is_slip):
        yield sign("scale", f"{part.path} is in 0 to 1/255. Was it divided by 255 twice?", tiny)


def _stray_labels(part: Part) -> Iterator[Sign]:
    classes = {label: one for label, one in (part.classes or {}).items() if label != IGNORED}
    total = count_of(classes.values())
    if total < _LEAST_SAMPLES or part.role == "boxes" or part.is_name:
        return
    counts: dict[Any, int] = {label: members.count for label, members in classes.items()}
    if all(isinstance(label, str) for label in counts):
        strays, usual = _misspelt(counts), "spelt otherwise"
    elif any(isinstance(label, (str, bytes)) for label in counts):
        return
    else:
        is_single = part.commonest("size_bits") == 1
        strays = _far_from_the_classes(counts) if is_single else _far_above_the_greatest(counts)
        strays = _unlike_classes(strays, counts)
        rest = [int(label) for label in counts if label not in strays]
        usual = f"{min(rest)} to {max(rest)}" if is_single else f"at most {max(rest)}"
    if strays and is_rare(sum(counts[label] for label in strays), total):
        shown = one_line(listed([repr(x if isinstance(x, str) else int(x)) for x in strays], 4))
        words = f"{part.path} has the stray label {shown}. The other labels are {usual}."
        yield sign("label", words, (classes[label] for label in strays))


def _unlike_classes(far: list[Any], counts: dict[Any, int]) -> list[Any]:
    """Of labels outside the classes, those that are neither a rare class nor sparse ids."""
    below, above = [x for x in far if x < 0], [x for x in far if x > 0]
    if not 0 < len(above) <= 2:
        return below
    top = max(label for label in counts if label < min(above))
    once = max(2, sum(counts.values()) / 1000)
    return below + [
        x for x in above if x in _PLACEHOLDERS or (x >= 10 * (top + 1) and counts[x] <= once)
    ]


def _misspelt(counts: dict[str, int]) -> list[str]:
    """Rare labels that differ from a common one only by their case or by spaces."""
    alike: Counter[str] = Counter()
    for label, count in counts.items():
        alike[label.strip().casefold()] += count
    strays = [x for x, count in counts.items() if count * 5 <= alike[x.strip().casefold()]]
    return [label for label in strays if len(label) > 1]


def _far_from_the_classes(counts: dict[Any, int]) -> list[Any]:
    """Labels outside a run of classes that starts at 0 or 1, and that does not thin out to them."""
    labels = sorted(label for label in counts if label >= 0)
    total = sum(counts.values())
    for number in range(2, len(labels) + 1):
        top, beyond = labels[number - 1], labels[number:]
        if labels[0] > 1 or number < 0.8 * (top + 1 - labels[0]):
            break
        mean = total / number
        factor = 2 if counts[top] >= max(5, mean / 2) else 5
        if not beyond or beyond[0] > factor * (top + 1):
            below = [label for label in counts if label < 0]
            are_few = sum(counts[label] for label in below) <= max(2, total / 30)
            is_sudden = counts[labels[0]] >= max(3, mean / 3)
            return [*(sorted(below) if are_few and is_sudden else []), *beyond]
    return []


def _far_above_the_greatest(counts: dict[Any, int]) -> list[Any]:
    """For masks and lists of labels, of which `counts` has only the greatest in each sample."""
    top = max(counts, key=lambda label: (counts[label] * (label != _VOID), label))
    above = sorted(label for label in counts if label > top and label != _VOID)
    is_usual = top >= 1 and counts[top] * 3 >= sum(counts.values())
    return above if is_usual and above and above[0] > 3 * (top + 1) else []


def _empty(part: Part, is_main: bool) -> Iterator[Sign]:
    """An image may well have no boxes, and a table no remark, so few parts are held to this."""
    total, rank = count_of(part.looks.values()), part.commonest("rank")
    empty = _where(part, lambda look: look.size_bits == 0)
    has_short = bool(_where(part, lambda look: 0 < look.size_bits <= 2))
    is_text = part.commonest("dtype") == "text"
    # A space is a token like another among single characters.
    may_be_blank = is_text and (not is_main or part.commonest("size_bits") <= 2)
    if empty and not part.is_target and not may_be_blank:
        few = is_rare(count_of(empty), total)
        if is_main:
            is_odd = few or (not has_short and count_of(empty) * 5 <= total)
        else:
            is_odd = few and rank == 1 and not has_short and part.commonest("dtype") != "list"
        if is_odd:
            yield sign(
                "empty", f"{part.path} is {'empty, or blank' if is_text else 'empty'}.", empty
            )
    shape = part.shapes.get(3)
    if is_main and rank == 3 and shape and {shape[0], shape[2]} & {1, 3}:
        blank = _where(part, lambda look: look.size_bits and look.magnitude == ZERO)
        faint = _where(part, lambda look: look.magnitude > ZERO and not look.fractional)
        is_pictures = part.high > 31 or not count_of(faint) * 2 > total
        if blank and is_pictures and total >= _LEAST_SAMPLES and count_of(blank) * 40 <= total + 40:
            yield sign("empty", f"{part.path} is an empty image: it holds only zeros.", blank)


def _huge(part: Part, is_main: bool) -> Iterator[Sign]:
    """A few sizes far above all others. The more those differ, the wider the gap must be."""
    counts: Counter[int] = Counter()
    for look, members in part.by_look():
        if look.size_bits:
            counts[look.size_bits] += members.count
    total, bits = counts.total(), sorted(counts)
    absent = count_of(_where(part, lambda look: not look.size_bits))
    is_optional = absent and not (is_main and is_rare(absent, total))
    if total < _LEAST_SAMPLES or is_optional:
        return
    below, median = 0, 0
    for top, following in zip(bits, bits[1:], strict=False):
        below += counts[top]
        median = median or (top if below * 2 >= total else 0)
        if total - below <= 1 + total // 100 and following - top >= max(5, 4 + top - median):
            unit = {"text": "characters", "list": "items"}.get(part.commonest("dtype"), "elements")
            words = (
                f"{part.path} is huge: it has {2 ** (following - 1):,} {unit} or more, and the "
                f"other samples have fewer than {2**top:,}."
            )
            yield sign("huge", words, _where(part, lambda look: look.size_bits > top))  # noqa: B023
            return


def of_collated(part: Part) -> Iterator[Sign]:
    """What a collate function has made of the labels."""
    # One that masks tokens at random may miss a whole short row, and never leaves all aligned.
    whole_rows = count_of(part.verdicts.get(word, Members()) for word in ("ignored", "aligned"))
    is_masking = whole_rows < count_of(part.looks.values())
    for one in of_targets(part):
        if one.kind == "shifted" or (one.kind == "ignored" and not is_masking):
            yield one._replace(sentence=f"After the collate function, {one.sentence}")


def of_targets(part: Part) -> Iterator[Sign]:
    """What the verdicts of `targets` on single samples come to."""
    seen = Counter({word: members.count for word, members in part.verdicts.items()})

    def of(kind: str, words: str, *verdicts: str) -> Sign:
        return sign(kind, f"{part.path} {words}", (part.verdicts[x] for x in verdicts if seen[x]))

    if seen["ignored"]:
        words = f"is all {IGNORED}, which the loss ignores: it teaches nothing, or gives a NaN."
        yield of("ignored", words, "ignored")
    elif part.classes and set(part.classes) == {IGNORED}:
        words = f"{part.path} is {IGNORED} in every sample, which the loss ignores."
        yield sign("ignored", words, part.classes.values())
    if seen["shifted"] and seen["unrelated"] * 4 <= seen["shifted"]:
        words = (
            "is already shifted by one against input_ids. A Hugging Face model shifts the labels "
            "itself, and would learn to predict two tokens ahead."
        )
        yield of("shifted", words, "shifted")
    fractions = seen["blended"] + seen["softened"]
    is_rare_fraction = fractions > 0 and not seen["smooth"] and is_rare(fractions, seen["whole"])
    if seen["blended"] > seen["smooth"] or is_rare_fraction:
        words = (
            "looks like a mask of classes, but has fractional values. Was it resized with "
            "bilinear interpolation? Use nearest."
        )
        yield of("mask", words, "blended", "softened")
    if seen["divided"] > fractions + seen["smooth"]:
        words = "looks like a mask of classes that was divided by 255, as ToTensor does it."
        yield of("mask", words, "divided")
    if seen["flat"] and not seen["inverted"] + seen["centred"]:
        if is_rare(seen["flat"], seen["corners"]):
            yield of("boxes", "has a box with no width or no height.", "flat")
    sized, swapped = seen["sized"] + seen["sized far"], seen["swapped"]
    if seen["inverted"] * 4 > seen["centred"]:
        is_wrong = True
    else:
        is_xywh = seen["sized far"] and sized >= 3 and is_rare(swapped, sized)
        is_slip = swapped + sized and is_rare(swapped + sized, seen["corners"])
        is_wrong = bool(is_xywh or is_slip) and is_rare(seen["outside"], seen.total())
    if is_wrong:
        words = (
            "has boxes that are not corners (x0, y0, x1, y1): one ends before it starts. "
            "Are they (x, y, width, height)?"
        )
        yield of("boxes", words, "inverted", "centred", "sized", "sized far", "swapped")
