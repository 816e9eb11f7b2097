"""Naming the files of the samples that a report points at."""

from __future__ import annotations

from collections.abc import Iterable

from tensor_contracts.backends import datasets, registry
from tensor_contracts.backends.data.files import file_in_record, file_of
from tensor_contracts.data.audit.readers import attempt, auditing
from tensor_contracts.data.audit.reading import Pass
from tensor_contracts.data.audit.remarks import MAX_POSITIONS, Remark
from tensor_contracts.data.audit.report import Report
from tensor_contracts.data.samples import declared_by

_TRIES = 8  # a dataset that names none of so many files is not asked for more


class FileNames:
    """Looks in the dataset's own lists first, and then at what the samples themselves named."""

    def __init__(self, read: Pass) -> None:
        source, reading, dataset, index_of = (
            read.source,
            read.reading,
            read.dataset,
            read.index_of(),
        )
        while datasets.is_subset(dataset.__class__):
            dataset = dataset.dataset
        self._dataset = dataset
        self._listed = registry.pipelines().files(source) if datasets.is_pipeline(source) else ()
        self._named = {index_of(at): file for at, file in reading.inspected.files.items()}
        # What only workers have read may be unfit to be opened in this process.
        self._may_read = bool(self._named) and not (reading.in_workers or reading.interrupted)

    def add_to(self, report: Report) -> None:
        for one in (*report.findings, *report.warnings):
            if isinstance(one, Remark):
                one.files = self._of(one.indices)
        for cause in report.causes if report._noun == "samples" else ():
            report.files |= self._of(cause.indices)

    def _of(self, indices: Iterable[int]) -> dict[int, str]:
        files: dict[int, str] = {}
        for tried, index in enumerate(indices):
            if tried >= (MAX_POSITIONS if files else _TRIES):
                break
            if file := self._file(index, may_read=tried < _TRIES):
                files[index] = file
        return files

    def _file(self, index: int, may_read: bool) -> str | None:
        if self._dataset is None:
            return str(self._listed[index]) if index < len(self._listed) else self._named.get(index)
        file = attempt(file_of, self._dataset, index)
        if not isinstance(file, str):
            file = self._named.get(index)
        if file is None and may_read and self._may_read:
            with auditing(declared_by(self._dataset)):
                file = attempt(lambda: file_in_record(self._dataset[index]))
        return file if isinstance(file, str) else None
