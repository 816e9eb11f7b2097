"""Finding the file that a sample is read from, where its dataset keeps a list of them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tensor_contracts.backends import datasets
from tensor_contracts.backends.data import hugging_face

_ENDS_AS_A_FILE = re.compile(r"[^\n]{0,4096}[^\s.]\.[A-Za-z][A-Za-z0-9]{1,7}")
_SAYS_FILE = re.compile(r"file|path|im(?:a?g)|fname|wav|audio|video", re.IGNORECASE)
_SAYS_INPUT = re.compile(r"im(?:a?g)|wav|audio|video|input|rgb", re.IGNORECASE)
_SAYS_TARGET = re.compile(
    r"(?<![a-z])(mask|label|target|annot|depth|trimap|(seg|segmentation|ann|gt|y)s?(?![a-z]))"
)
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
    """The file of the input that a sample, or an entry in a dataset's list, names."""
    if depth and isinstance(record, Mapping):
        return _of_the_input(
            (str(key), file_in_record(part, depth - 1))
            for key, part in record.items()
            if not isinstance(part, str) or _SAYS_FILE.search(str(key))
        )
    if depth and isinstance(record, (tuple, list)):
        return next(filter(None, (file_in_record(part, depth - 1) for part in record[:4])), None)
    file = file_in(record)
    is_text = depth < 2 and file is not None and " " in file and not os.path.exists(file)
    return None if is_text else file


def _of_the_input(named: Iterable[tuple[str, str | None]]) -> str | None:
    """Among files that are kept under several names, the one that is surely the input's."""
    files = {name: file for name, file in named if file and not _says_target(name)}
    for says in (_SAYS_INPUT, _SAYS_FILE):
        files = {name: file for name, file in files.items() if says.search(name)} or files
    distinct = set(files.values())
    return distinct.pop() if len(distinct) == 1 else None


def _says_target(name: str) -> bool:
    return bool(_SAYS_TARGET.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()))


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
        named = [(name, _file_in_entry(one, index, dataset)) for name, one in lists.items()]
        if file := _of_the_input(named):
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


def _file_in_entry(entries: Any, index: int, dataset: Any) -> str | None:
    if not hasattr(entries, "iloc"):
        return file_in_record(entries[index])
    rows = entries.iloc
    if entries.index[index] != index:
        # The rows were shuffled or filtered, so it matters how the dataset looks one up.
        used = set(getattr(getattr(type(dataset).__getitem__, "__code__", None), "co_names", ()))
        by_position, by_label = bool(used & {"iloc", "iat"}), bool(used & {"loc", "at"})
        if by_position == by_label or (by_label and (entries.index == index).sum() != 1):
            return None
        rows = entries.iloc if by_position else entries.loc
    entry = rows[index]
    return file_in_record(entry.to_dict() if datasets.is_frame(type(entries)) else entry)


def _file_in_table(table: Any, index: int) -> str | None:
    """An image, audio or video column stores a path, which the Arrow format leaves undecoded."""
    return file_in_record(table.with_format("arrow")[index].to_pylist()[0])
