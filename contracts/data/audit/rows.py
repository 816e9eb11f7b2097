"""Reading tables row by row: a pandas frame or series, or a pair of arrays `(X, y)`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensor_contracts.backends import datasets
from tensor_contracts.data.audit.readers import describes_batch
from tensor_contracts.data.samples import HELD
from tensor_contracts.spec.structures import Written

_MAX_ARRAYS = 4
_LEAST_ROWS = 8  # with fewer, what might be a column is more likely a sample


class _Rows:
    """A dataset of the rows of a frame or series, whose own `[key]` takes a column or a label."""

    def __init__(self, table: Any) -> None:
        self._table = table
        self._columns: dict[Any, Any] | None = None
        # A row of pandas has one dtype, so it would turn integer labels into floats.
        is_mixed = datasets.is_frame(table.__class__) and len(set(table.dtypes)) > 1
        if is_mixed and table.columns.is_unique:
            self._columns = {name: column.iloc for name, column in table.items()}
        setattr(self, HELD, getattr(table, HELD, None))

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, position: int) -> Any:
        if self._columns is None:
            return self._table.iloc[position]
        return {name: column[position] for name, column in self._columns.items()}


class Arrays:
    """A dataset whose every sample has one row of each array, in the structure that they have."""

    def __init__(self, arrays: Any) -> None:
        self._keys = list(arrays) if isinstance(arrays, Mapping) else None
        columns = list(arrays.values() if self._keys is not None else arrays)
        self._arrays = [Arrays(x) if _is_group(x) else _of_table(x) for x in columns]
        self.lengths = _lengths(arrays, True)

    def __len__(self) -> int:
        return min(self.lengths)

    def __getitem__(self, position: int) -> Any:
        row = tuple([array[position] for array in self._arrays])
        return row if self._keys is None else dict(zip(self._keys, row, strict=True))


def _is_array(value: Any) -> bool:
    """Whether `value` has rows of numbers or text, as opposed to rows that are whole samples."""
    has_rows = hasattr(value, "__getitem__") and len(getattr(value, "shape", ())) > 0
    return has_rows and not datasets.has_columns(value.__class__)


def _is_column(value: Any) -> bool:
    is_sequence = isinstance(value, Sequence) and not isinstance(value, (str, bytes))
    return is_sequence or _is_array(value)


def _is_group(value: Any) -> bool:
    """Whether `value` is the several inputs of a model: a dict of columns, or a few arrays."""
    if datasets.is_keyed(value.__class__):
        return bool(value) and all(map(_is_column, value.values()))
    if type(value) not in (tuple, list) or not 0 < len(value) <= _MAX_ARRAYS:
        return False
    return all(map(_is_array, value)) and min(x.shape[0] for x in value) >= _LEAST_ROWS


def _lengths(value: Any, is_group: bool = False) -> list[int]:
    """The number of rows of a column, or of each column in a group."""
    if is_group or _is_group(value):
        parts = value.values() if isinstance(value, Mapping) else value
        return [length for part in parts for length in _lengths(part)]
    return [int(value.shape[0]) if _is_array(value) else len(value)]


def _kind(column: Any) -> Any:
    """What the rows of a column are like. Samples tend to be of one kind, and columns not."""
    if _is_array(column):
        return len(column.shape), str(getattr(column, "dtype", ""))
    if isinstance(column, Mapping):
        return frozenset(column)
    return type(column[0]) if len(column) else None


def _are_columns(items: tuple[Any, ...] | list[Any]) -> bool:
    """Whether a tuple or a list is like `(X, y)`, and not a few samples."""
    if not 2 <= len(items) <= _MAX_ARRAYS or not all(_is_column(x) or _is_group(x) for x in items):
        return False
    lengths, is_pair = set(_lengths(items, True)), len(items) == 2
    are_unlike = len(set(map(_kind, items))) > 1
    has_array, is_long = any(map(_is_array, items)), min(lengths) >= _LEAST_ROWS
    if isinstance(items, list):  # most lists are of samples, so it takes more to be sure
        return is_pair and are_unlike and is_long and len(lengths) == 1
    if len(lengths) > 1:
        return is_pair and are_unlike and (has_array or is_long)
    if has_array:
        return is_pair or are_unlike
    if not are_unlike:  # such as sentences and their translations
        return is_pair and is_long and not any(map(_is_group, items))
    return is_long or all(_is_group(x) or len(set(map(type, x))) == 1 for x in items)


def _of_table(source: Any) -> Any:
    is_table = datasets.derives(source.__class__, "pandas", "DataFrame", "Series")
    return _Rows(source) if is_table else source


def by_position(source: Any, form: Written | None = None) -> Any:
    """`source`, or for a table a dataset of its rows. A frame's has the frame's contract.

    A tuple of arrays stays a dataset of those arrays where `form` describes one of them.
    """
    if isinstance(source, (tuple, list)) and not hasattr(source, HELD) and _are_columns(source):
        rows = Arrays(source)
        if form is None or not len(rows) or not describes_batch(form, [rows[0]], source[0]):
            return rows
    return _of_table(source)
