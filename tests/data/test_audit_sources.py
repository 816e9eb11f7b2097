"""The audit names a sample's file, and reads a pair of arrays row by row."""

import pathlib

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset

import tensor_contracts as tc


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """Thirty pictures, of which number 7 is grey, and 20 is a copy of 3."""
    folder = tmp_path_factory.mktemp("pictures") / "cats"
    folder.mkdir()
    paths = [str(folder / f"{i:02}.png") for i in range(30)]
    for i, path in enumerate(paths):
        pixels = np.random.default_rng(3 if i == 20 else i).integers(256, size=(8, 8, 3))
        Image.fromarray(pixels.astype("uint8")).convert("L" if i == 7 else "RGB").save(path)
    return paths


class Pictures:
    """It keeps its files where no audit would look, and shows only the `attributes` given."""

    def __init__(self, paths, make=np.array, **attributes):
        self.read, self.length = lambda index: make(Image.open(paths[index])), len(paths)
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(index), 0


def folder(paths, make=np.array):
    return Pictures(paths, make, samples=[(path, 0) for path in paths])


def table(paths):
    import datasets

    return datasets.Dataset.from_dict({"image": paths}).cast_column("image", datasets.Image())


SOURCES = {
    "folder": folder,
    "paths": lambda paths: Pictures(paths, image_paths=list(map(pathlib.Path, paths))),
    "frame": lambda paths: Pictures(paths, df=pd.DataFrame({"label": 0, "file": paths})),
    "joined subsets": lambda paths: ConcatDataset(
        [Subset(folder(paths[::-1]), range(29, 24, -1)), folder(paths[5:])]
    ),
    "loader": lambda paths: DataLoader(Subset(folder(paths), range(2, 30)), 1, shuffle=True),
    "PIL": lambda paths: Pictures(paths, lambda image: image),
    "stream": lambda paths: map(Image.open, paths),
    "Hugging Face": table,
    "wrapper": lambda paths: Pictures(paths, dataset=folder(paths)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_files_of_bad_samples_and_of_warnings_are_named(files, source):
    report = tc.audit(SOURCES[source](files))
    assert report.files == {7: files[7]} and f"  File: {files[7]}" in str(report)
    assert report.warnings[0].files == {3: files[3], 20: files[20]}


def test_file_follows_a_shuffle_or_is_not_named(files):
    assert list(tc.audit(table(files).shuffle(seed=0)).files.values()) == [files[7]]
    assert not tc.audit(Pictures(files[::-1], files=files, indices=range(29, -1, -1))).files


class Framed:
    def __init__(self, paths):
        self.df = pd.DataFrame({"file": paths}).sample(frac=1, random_state=0)

    def __len__(self):
        return len(self.df)


class ByLabel(Framed):
    def __getitem__(self, index):
        return np.array(Image.open(self.df.loc[index, "file"]))


class ByPosition(Framed):
    def __getitem__(self, index):
        return np.array(Image.open(self.df.iloc[index]["file"]))


class ByColumn(Framed):
    def __getitem__(self, index):
        return np.array(Image.open(self.df["file"][index]))


def test_file_in_a_shuffled_frame_is_the_right_one_or_none(files):
    for kind in (ByLabel, ByPosition):
        assert list(tc.audit(kind(files)).files.values()) == [files[7]]
    assert not tc.audit(ByColumn(files)).files


def test_file_of_the_input_is_named_and_not_that_of_its_mask(files):
    masks = [f"masks/{i}.png" for i in range(30)]
    both = {"mask_paths": masks, "image_paths": files}
    for attributes in (both, {"df": pd.DataFrame(both)}, {"label_files": masks, "xs": files}):
        assert tc.audit(Pictures(files, **attributes)).files == {7: files[7]}
    for attributes in ({"mask_paths": masks}, {"left_files": masks, "right_files": files}):
        assert not tc.audit(Pictures(files, **attributes)).files


def test_file_of_a_sample_that_raises_is_named(files):
    assert tc.audit(folder([*files[:5], "gone.png"])).files == {5: "gone.png"}


@pytest.mark.parametrize("shuffle", [False, True])
def test_keras_names_files_where_their_order_is_kept(files, shuffle):
    import keras

    root = pathlib.Path(files[0]).parents[1]
    data = keras.utils.image_dataset_from_directory(root, image_size=(8, 8), shuffle=shuffle)
    (warning,) = tc.audit(data.map(lambda x, y: (x / 255, y))).warnings
    assert warning.files == ({} if shuffle else {3: files[3], 20: files[20]})


def test_one_file_in_two_folders_is_in_both_however_it_is_augmented(files):
    def augment(image):
        return np.array(image) + np.random.random()

    train = folder(files[10:20], augment)
    assert tc.audit(train, against=folder(files[20:], augment)).ok
    (finding,) = tc.audit(train, against=folder(files[19:], augment)).findings
    assert finding.files == {9: files[19]}


X, Y = np.random.default_rng(0).random((30, 4)), np.arange(30) % 3


@pytest.mark.parametrize(
    "pair",
    [
        (X, Y),
        (X, Y.tolist()),
        (torch.tensor(X), torch.tensor(Y)),
        (pd.DataFrame(X), pd.Series(Y, index=range(100, 130))),
    ],
)
def test_pair_of_arrays_is_read_row_by_row(pair):
    report = tc.audit(pair)
    assert report.ok and report.checked == 30 and "Audit of the arrays" in str(report)
    assert report.spec == tc.Spec(("float64[4]", "int64[]"))
    assert tc.audit(pair, ("[4]", "int[] in [0, 2)")).violation_count == 10


WORDS = [f"text {i}" for i in range(30)]


@pytest.mark.parametrize(
    ("columns", "spec"),
    [
        ([X, Y], ("float64[4]", "int64[]")),
        ((WORDS, Y.tolist()), (..., "int64[]")),
        ([WORDS, Y], (..., "int64[]")),
        ((tuple(WORDS), tuple(Y)), (..., "int64[]")),
        ((WORDS, WORDS), (..., ...)),
        (({"a": X, "b": Y}, Y), ({"a": "float64[4]", "b": "int64[]"}, "int64[]")),
        (({"a": X}, {"b": Y.tolist()}), ({"a": "float64[4]"}, {"b": "int64[]"})),
        (((X, Y), Y), (("float64[4]", "int64[]"), "int64[]")),
        (([X, Y], Y), (("float64[4]", "int64[]"), "int64[]")),
    ],
)
def test_columns_of_other_kinds_are_read_row_by_row(columns, spec):
    report = tc.audit(columns)
    assert report.ok and report.checked == 30 and report.spec == tc.Spec(spec)


def test_columns_of_other_kinds_that_do_not_pair_up():
    for columns in ((WORDS, Y[:29].tolist()), ({"a": X, "b": X[:29]}, Y)):
        assert "do not pair up" in tc.audit(columns).findings[0]


def test_few_samples_are_not_taken_for_columns():
    sample = {"a": X, "b": Y}
    for samples in ([X, X], [X, Y[:9]], (sample, sample), ((X, Y), (X, Y)), [WORDS, WORDS]):
        assert tc.audit(samples).checked == 2


def test_arrays_of_unlike_length_are_a_finding():
    assert tc.audit((X, Y[:29])).findings == [
        "The arrays have 30, 29 rows, so they do not pair up."
    ]


def test_tuple_of_samples_is_still_one():
    assert tc.audit((X, X, X)).checked == 3
    assert tc.audit((X, X[:9])).checked == 2
    assert tc.audit((X, X), "float64[n 4]").checked == 2
    assert tc.audit((X, X)).checked == tc.audit((X, Y, Y)).checked == 30
