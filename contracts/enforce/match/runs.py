"""Matching a shape that has several runs of axes, once all of them but one are bound."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from tensor_contracts.backends.protocols.tensors import RAGGED
from tensor_contracts.backends.unknown import Unknown, apply
from tensor_contracts.enforce.match.bindings import Bindings, Claim, Undefined
from tensor_contracts.enforce.match.match_state import MatchState, Skipped, Uncut
from tensor_contracts.enforce.match.places import Seen, show_sizes
from tensor_contracts.enforce.report import sentences
from tensor_contracts.spec.nodes import Axis, TensorSpec
from tensor_contracts.spec.runs import Lengths, lengths_of

_MAX_CUTS = 256


def claims_at(
    spec: TensorSpec, shape: tuple[Any, ...], cut: tuple[int, ...], seen: Seen
) -> list[Claim]:
    """Each entry of the spec with its size or its run of sizes, where each takes `cut` axes."""
    starts = itertools.accumulate(cut, initial=0)
    return [
        Claim(axis, shape[start : start + length] if axis.many else shape[start], seen, start)
        for axis, start, length in zip(spec.axes, starts, cut, strict=False)
    ]


def claims_at_the_ends(spec: TensorSpec, shape: tuple[Any, ...] | None, seen: Seen) -> list[Claim]:
    """The claims before the first run and after the last, which need no cut."""
    ends = [*range(spec.runs_at[0]), *range(spec.runs_at[-1] + 1 - len(spec.axes), 0)]
    if shape is not None:
        return [Claim(spec.axes[i], shape[i], seen, i % len(shape)) for i in ends]
    assert seen.facts is not None
    backend, tensor = seen.facts.backend, seen.facts.value
    return [Claim(spec.axes[i], Unknown(backend, "axis", tensor, i), seen, i) for i in ends]


def claims_between(uncut: Uncut, cut: tuple[int, ...]) -> list[Claim]:
    """The claims from the first run to the last."""
    spec, shape, seen = uncut
    assert shape is not None
    return claims_at(spec, shape, cut, seen)[spec.runs_at[0] : spec.runs_at[-1] + 1]


def lengths_in(uncut: Uncut, bindings: Bindings) -> Lengths | None:
    """The lengths of the runs, if all but one are bound. May raise `Undefined`."""
    return lengths_of(uncut.spec, lambda axis: _length(_run(axis, uncut, bindings)))


def cut_what_can_be(state: MatchState) -> bool:
    """Claim the axes of each waiting shape that can now be cut. Says whether there was one."""
    waiting, state.uncut = state.uncut, []
    for uncut in waiting:
        try:
            lengths = lengths_in(uncut, state.bindings)
        except Undefined as problem:
            sentence = f"{uncut.seen.place} must be {uncut.spec.shape_text}, but {problem}."
            state.add_violation("shape", uncut.seen, sentence)
            continue
        if lengths is None:
            state.uncut.append(uncut)
        elif uncut.shape is None or any(isinstance(one, Unknown) for one in lengths.known):
            _cut_in_graph(state, uncut, lengths)
        elif (cut := lengths.at_rank(len(uncut.shape))) is not None:
            uncut.seen.cut = cut
            state.claim_all(claims_between(uncut, cut))
        else:
            _demand_rank(state, uncut, lengths, len(uncut.shape), False)
    return len(state.uncut) < len(waiting)


def refuse_what_no_cut_fits(state: MatchState) -> None:
    """Try every cut of each shape that still waits, as for an argument that is `None`."""
    for uncut in [one for one in state.uncut if one.shape is not None]:
        spec, shape, seen = uncut
        cuts = list(itertools.islice(_cuts(spec, len(shape or ())), _MAX_CUTS + 1))
        if len(cuts) <= _MAX_CUTS and not any(_may_fit(state, uncut, cut) for cut in cuts):
            sentence = f"{seen.place} has shape {show_sizes(shape)}, which is no {spec.shape_text}."
            state.add_violation("shape", seen, sentence)
            state.uncut = [one for one in state.uncut if one is not uncut]


def _cuts(spec: TensorSpec, rank: int) -> Iterator[tuple[int, ...]]:
    spare, runs = rank - spec.least_rank, spec.runs_at
    for ends in itertools.combinations_with_replacement(range(spare + 1), len(runs) - 1):
        shares = (stop - start for start, stop in itertools.pairwise((0, *ends, spare)))
        taken = dict(zip(runs, shares, strict=True))
        yield tuple(taken.get(i, 1) for i in range(len(spec.axes)))


def _may_fit(state: MatchState, uncut: Uncut, cut: tuple[int, ...]) -> bool:
    mark, violations = state.mark(), len(state.violations)
    state.claim_all(claims_between(uncut, cut))
    fails = any(one.condition is False for one in state.bindings.settle())
    fits = not fails and len(state.violations) == violations
    state.roll_back(mark)
    return fits


def _run(axis: Axis, uncut: Uncut, bindings: Bindings) -> Any:
    return None if axis.size is None else bindings.value_of(axis.size, uncut.seen.place)


def _length(run: Any) -> Any:
    """The number of axes in a run that is bound, if that can be told."""
    if isinstance(run, tuple):
        return len(run)
    if not (isinstance(run, Unknown) and run.op == "axes"):
        return None
    tensor, start, stop = run.args
    if not isinstance(stop, Unknown):
        stop = apply("+", Unknown(run.backend, "rank", tensor), stop or 0)
    return apply("max", apply("-", stop, start), 0)


def _total(lengths: Iterable[Any]) -> Any:
    known = (length for length in lengths if length is not None)
    return functools.reduce(functools.partial(apply, "+"), known, 0)


def _demand_rank(state: MatchState, uncut: Uncut, lengths: Lengths, rank: Any, fits: Any) -> None:
    spec, _, seen = uncut
    least = _total(lengths.known)
    more = {0: "", 1: " or more"}.get(lengths.free, f" plus a multiple of {lengths.free}")
    known = [axis for axis, n in zip(spec.axes, lengths.known, strict=True) if n is not None]
    message = (
        *(f"{seen.place} has rank ", rank, f", but {spec.shape_text} has rank ", least, more),
        *sentences.runs_in([axis for axis in known if axis.many], seen.place, state.bindings),
        ".",
    )
    gives: dict[int | str, int] | None
    gives = {"rank": least} if type(least) is int and not lengths.free else None
    expected = show_sizes(least) + more
    state.demand(fits, "rank", seen, message, gives, expected=expected, actual=show_sizes(rank))


def _cut_in_graph(state: MatchState, uncut: Uncut, lengths: Lengths) -> None:
    """Claim each axis at a position that the graph works out, since a rank is unknown."""
    spec, shape, seen = uncut
    assert seen.facts is not None
    if shape is not None and RAGGED in shape:
        why = "a ragged shape cannot be cut by a tensor of unknown rank"
        return state.skipped.append(Skipped("the shape of", seen, why))
    open_lengths = (one for one in lengths.known if isinstance(one, Unknown))
    backend, tensor = next(open_lengths, seen.facts).backend, seen.facts.value
    rank = Unknown(backend, "rank", tensor) if shape is None else len(shape)
    rest = apply("-", rank, _total(lengths.known))
    share = apply("quotient", rest, lengths.free) if lengths.free else 0
    is_shared_out = apply("==", apply("*", share, lengths.free), rest)
    _demand_rank(state, uncut, lengths, rank, apply("and", apply(">=", rest, 0), is_shared_out))
    cut = [share if length is None else length for length in lengths.known]

    def size_at(index: Any) -> Any:
        if shape is not None and type(index) is int and -len(shape) <= index < len(shape):
            return shape[index]
        return Unknown(backend, "axis", tensor, index)

    for i in range(spec.runs_at[0], spec.runs_at[-1] + 1):
        axis, start, to_end = spec.axes[i], _total(cut[:i]), _total(cut[i:])
        if isinstance(cut[i], Unknown):
            run = Unknown(backend, "axes", tensor, start, apply("+", start, cut[i]))
            state.bindings.claim(Claim(axis, run, seen, start))
        else:
            index = -to_end if isinstance(start, Unknown) and type(to_end) is int else start
            sizes = tuple(size_at(apply("+", index, k)) for k in range(cut[i]))
            state.bindings.claim(Claim(axis, sizes if axis.many else sizes[0], seen, index))
