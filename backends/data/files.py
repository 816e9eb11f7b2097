"""Finding the file that a sample is read from, where its dataset keeps a list of them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensor_contracts.backends import datasets
from tensor_contracts.backends.data import hugging_face

_ENDS_AS_A_FILE = re.compile(r"[^\n]{0,4096}[^\s.]\.[A-Za-z][A-Za-z0-9]{1,7}")
_SAYS_FILE = re.compile(r"file|path|im(?:a?g)|fname|wav|audio|video", re.IGNORECASE)
_LISTS_OF_PAIRS = ("samples", "imgs")
_WRAPPED = ("dataset", "subset", "base", "ds")
_MAX_WRAPPERS = 8


def file_in(value: Any) -> str | None:
    """The file that `value` names, or that it was opened from if it is a PIL image."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if datasets.derives(type(value), "PIL", "Image"):
        return os.fsdecode(getattr(value, "filename", "")) or None
    return str(value) if isinstance(value, str) and _ENDS_AS_A_FILE.fullmatch(value) else None


def file_in_record(record: Any, depth: int = 2) -> str | None:
    """The first file that a sample, or an entry in a dataset's list, names."""
    if depth and isinstance(record, Mapping):
        parts = [
            v for k, v in record.items() if not isinstance(v, str) or _SAYS_FILE.search(str(k))
        ]
    elif depth and isinstance(record, (tuple, list)):
        parts = list(record[:4])
    else:
        return file_in(record)
    files = (file_in_record(part, depth - 1) for part in parts)
    return next(
        (file for file in files if file and (" " not in file or os.path.exists(file))), None
    )


def file_of(dataset: Any, index: int) -> str | None:
    """The file of `dataset[index]`, found without reading that sample."""
    for _ in range(_MAX_WRAPPERS):
        dataset, index = _innermost(dataset, index)
        length = datasets.length_of(dataset)
        if length is None or not 0 <= index < length:
            return None
        if hugging_face.is_table(dataset.__class__):
            return _file_in_table(dataset, index)
        if isinstance(dataset, (list, tuple)):
            return file_in_record(dataset[index])
        kept = {} if type(dataset).__module__.startswith("grain") else _attributes(dataset)
        lists = {name: one for name, one in kept.items() if _is_list(one) and len(one) == length}
        if any(re.search("ind(?:ex|ices)|idx|order|perm", name) for name in lists):
            return None  # it has an order of its own
        for name in sorted(lists, key=lambda name: not _SAYS_FILE.search(name)):
            if file := _file_in_entry(lists[name], index):
                return file
        inner = (kept[name] for name in _WRAPPED if name in kept)
        dataset = next((one for one in inner if datasets.length_of(one) == length), None)
    return None


def labelled_file_of(dataset: Any, index: int) -> str | None:
    """The same, but only for a dataset like `ImageFolder`, in which a file is a whole sample."""
    dataset, index = _innermost(dataset, index)
    kept = _attributes(dataset)
    for name in _LISTS_OF_PAIRS:
        pairs = kept.get(name)
        if isinstance(pairs, list) and index < len(pairs) == datasets.length_of(dataset):
            if isinstance(pairs[index], (tuple, list)) and len(pairs[index]) == 2:
                return file_in(pairs[index][0])
    return None


def _innermost(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset beneath every `Subset` and `ConcatDataset`, and the index there."""
    while True:
        dataset, index = datasets.beneath_subsets(dataset, index)
        held = datasets.part_holding(dataset, index)
        if held is None:
            return dataset, index
        _, dataset, index = held


def _attributes(dataset: Any) -> dict[str, Any]:
    return dict(getattr(dataset, "__dict__", {}))


def _is_list(value: Any) -> bool:
    if isinstance(value, (list, tuple, range)):
        return True
    is_table = datasets.derives(type(value), "pandas", "DataFrame", "Series")
    return is_table or (isinstance(value, np.ndarray) and value.ndim > 0)


def _file_in_entry(entries: Any, index: int) -> str | None:
    if datasets.is_frame(type(entries)):
        return file_in_record(entries.iloc[index].to_dict())
    return file_in_record(getattr(entries, "iloc", entries)[index])


def _file_in_table(table: Any, index: int) -> str | None:
    """An image, audio or video column stores a path, which the Arrow format leaves undecoded."""
    return file_in_record(table.with_format("arrow")[index].to_pylist()[0])
