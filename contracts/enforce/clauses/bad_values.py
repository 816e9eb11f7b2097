"""The evidence that a tensor breaks a value clause, and the words for it."""

from __future__ import annotations

import math
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from tensor_contracts.backends.digest import Digest
from tensor_contracts.backends.protocols.tensors import Facts
from tensor_contracts.backends.value_tests import RULES, ValueTest

_LEAST_DIGITS = 7
_LARGEST_IN_FULL = 1e16  # a whole number above it is printed with an exponent


class BadValues(NamedTuple):
    """A tensor that fails `test`, as NumPy arrays."""

    test: ValueTest
    array: Any  # the elements
    bad: Any  # true wherever the clause's `passing` is false
    same_shape: bool  # whether `array` has the tensor's shape, so that an index means something
    digest: Digest | None = None  # if that is all there is, `array` has only the numbers in it

    def describe(
        self, values: Any, noun: str, show: Callable[[Any], str], span: bool = False
    ) -> str:
        """The first of `values` that is bad, where it is, and how many are: `2 at [1] (1 of ...)`.

        `values` has the shape of `bad`. With `span`, their minimum and maximum are given too.
        """
        failed, position, value, least, greatest, shape, _ = self.digest or self._digest(values)
        words = show(value) + (f" at {list(map(int, position))}" if len(position) else "")
        size = math.prod(map(int, shape))
        if size == 1:
            return words
        words += f" ({'some' if failed is None else f'{int(failed):,}'} of {size:,} {noun}"
        if span and least <= greatest:
            words += f"; they span {show(least)} to {show(greatest)}"
        return words + ")"

    def _digest(self, values: Any) -> Digest:
        import numpy as np

        first = np.unravel_index(int(self.bad.argmax()), self.bad.shape)
        numbers = values[values == values]
        least, greatest = (numbers.min(), numbers.max()) if numbers.size else (math.inf, -math.inf)
        position = first if self.same_shape else ()
        return Digest(self.bad.sum(), position, values[first], least, greatest, self.bad.shape)


def from_digest(test: ValueTest, digest: Digest) -> BadValues:
    """The evidence of a tensor of which only a digest is left."""
    import numpy as np

    from tensor_contracts.backends import numpy

    array = numpy.native(np.array([digest.value, digest.least, digest.greatest]))
    digest = digest._replace(value=array[0], least=array[1], greatest=array[2])
    return BadValues(test, array, np.array([True, False, False]), False, digest)


def find_bad_values(facts: Facts, test: ValueTest) -> BadValues | None:
    """Where the tensor fails `test`, if it does. This copies it to the host."""
    from tensor_contracts.backends import numpy

    rule = RULES[test.word]
    array = facts.backend.to_numpy(facts.value, not rule.elementwise)
    if rule.skips_gaps:
        array = numpy.with_gaps(array, facts.backend.gaps(facts.value))
    bad = ~numpy.passing(array, test)
    return BadValues(test, array, bad, array.shape == facts.shape) if bad.any() else None


def show_number(
    value: Any, passes: Callable[[Any], Any] = lambda number: False, bounds: Container[Any] = ()
) -> str:
    """`value` with as many digits as it takes to see whether it `passes`."""
    import numpy as np

    if not isinstance(value, (float, np.floating)):
        return str(value)
    if not np.isfinite(value):
        return str(value).replace("nan", "NaN")
    if value == int(value) and abs(int(value)) < _LARGEST_IN_FULL:
        return str(int(value))
    # A number that is rounded onto a bound or a whole number would read as exactly that.
    with np.errstate(over="ignore"):
        for digits in range(_LEAST_DIGITS, 17):
            text = f"{value:.{digits}g}"
            shown = type(value)(text)
            is_plain = shown not in bounds and not text.lstrip("-").isdecimal()
            if shown == value or (is_plain and passes(shown) == passes(value)):
                return text
    return str(value)
