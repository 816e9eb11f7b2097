"""The options of a watch: which checks it leaves out, and whether a finding is raised."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from tensor_contracts.spec.errors import did_you_mean
from tensor_contracts.training.watch import checks as checks  # its import registers each check
from tensor_contracts.training.watch.check import registered


class Options(NamedTuple):
    ignored: frozenset[str]
    strict: bool
    defers: bool = False

    def with_only(self, checks: frozenset[str]) -> Options:
        """These options, with every other check left out."""
        return self._replace(ignored=self.ignored | ({x.name for x in registered()} - checks))


def options_of(
    ignore: str | Iterable[str], strict: bool, defer: bool = False, **switches: bool
) -> Options:
    """Check the arguments of `watch`. `switches` says, by its name, whether a check is wanted."""
    for name, value in {"strict": strict, "defer": defer, **switches}.items():
        if value not in (True, False):
            raise TypeError(f"{name} must be True or False, not {value!r}.")
    switched_off = {name for name, is_wanted in switches.items() if not is_wanted}
    return Options(names_to_ignore(ignore) | switched_off, bool(strict), bool(defer))


def names_to_ignore(ignore: str | Iterable[str]) -> frozenset[str]:
    """The checks that `ignore` names. One text may have several, between commas or spaces."""
    texts = (
        list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    )
    known = sorted({check.name for check in registered()} - {"failure"})
    names = set()
    for text in texts:
        if not isinstance(text, str):
            raise TypeError(f'ignore takes the names of checks, such as "logits", not {text!r}.')
        for name in [text] if text in known else text.lower().replace(",", " ").split():
            if name not in known:
                raise ValueError(
                    f"watch has no check named {name!r}.{did_you_mean(name, known)} "
                    f"The checks are {', '.join(known)}."
                )
            names.add(name)
    return frozenset(names)
