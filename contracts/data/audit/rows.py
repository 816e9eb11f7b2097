"""Reading tables row by row: a pandas frame or series, or a pair of arrays `(X, y)`."""

from __future__ import annotations

from typing import Any

from tensor_contracts.backends import datasets
from tensor_contracts.data.audit.readers import describes_batch
from tensor_contracts.data.samples import HELD
from tensor_contracts.spec.structures import Written

_MAX_ARRAYS = 4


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
    """A dataset whose every sample has one row of each array."""

    def __init__(self, arrays: tuple[Any, ...]) -> None:
        self._arrays = [by_position(array) for array in arrays]
        self.lengths = [_length(array) for array in arrays]

    def __len__(self) -> int:
        return min(self.lengths)

    def __getitem__(self, position: int) -> Any:
        return tuple([array[position] for array in self._arrays])


def _length(array: Any) -> int:
    return len(array) if type(array) is list else int(array.shape[0])


def _is_array(value: Any) -> bool:
    """Whether `value` has rows of numbers or text, as opposed to rows that are whole samples."""
    has_rows = hasattr(value, "__getitem__") and len(getattr(value, "shape", ())) > 0
    return has_rows and not datasets.has_columns(value.__class__)


def _are_columns(items: tuple[Any, ...]) -> bool:
    """Whether a tuple is like `(X, y)`, and not a few samples."""
    arrays = [item for item in items if type(item) is not list]
    if len(items) < 2 or not arrays or not all(map(_is_array, arrays)):
        return False
    kinds = {(len(getattr(x, "shape", ())), str(getattr(x, "dtype", ""))) for x in items}
    if len(set(map(_length, items))) > 1:
        return len(items) == len(kinds) == 2
    return len(items) == 2 or (len(items) <= _MAX_ARRAYS and len(kinds) > 1)


def by_position(source: Any, form: Written | None = None) -> Any:
    """`source`, or for a table a dataset of its rows. A frame's has the frame's contract.

    A tuple of arrays stays a dataset of those arrays where `form` describes one of them.
    """
    if isinstance(source, tuple) and not hasattr(source, HELD) and _are_columns(source):
        rows = Arrays(source)
        if form is None or not len(rows) or not describes_batch(form, [rows[0]], source[0]):
            return rows
    is_table = datasets.derives(source.__class__, "pandas", "DataFrame", "Series")
    return _Rows(source) if is_table else source
