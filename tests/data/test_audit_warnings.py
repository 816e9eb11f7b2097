"""The audit's warnings: each names its samples, and healthy data that looks alike draws none."""

import json
import pickle
import types

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import datasets as bundled
from sklearn.decomposition import PCA
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, Subset

import tensor_contracts as tc
from tensor_contracts.data.audit import hashing
from tensor_contracts.data.audit.report import as_data

R = np.random.default_rng()
EVERY = list(range(60))


@pytest.fixture(autouse=True)
def seeded():
    R.bit_generator.state = np.random.default_rng(0).bit_generator.state


def warned(report):
    return [(one.kind, one.indices) for one in report.warnings]


def image(side=16):
    return R.random((3, side, side), "float32")


def tokens(length):
    return R.integers(5, 5000, length)


def mask(method, classes=2, side=20):
    drawn = np.zeros((33, 33), "float32")
    drawn[R.integers(2, 9) : 25, 5 : R.integers(18, 30)] = classes
    return np.asarray(Image.fromarray(drawn).resize((side, side), method))


def boxes(count, sized):
    origin, size = 16 * R.random((count, 2)), 4 + 12 * R.random((count, 2))
    return np.hstack([origin, size if sized else origin + size])


def sized_boxes(count):
    return np.vstack([[15, 15, 9, 9], boxes(count - 1, True)])


def language(shift, prompt=0, padding=0, keys=("input_ids", "labels")):
    run = tokens(21)
    labels = run[shift : 20 + shift].copy()
    labels[:prompt] = -100
    padded = np.pad(run[:20], (0, padding)), np.pad(labels, (0, padding), constant_values=-100)
    return dict(zip(keys, padded, strict=True))


def as_lists(sample):
    return {key: part.tolist() for key, part in sample.items()}


def blob(side=20):
    y, x = np.ogrid[:side, :side]
    return np.hypot(y - R.uniform(6, 14), x - R.uniform(6, 14))


TWIN = np.random.default_rng(1).random((3, 16, 16), "float32")
SMOOTH, NEAREST = Image.BILINEAR, Image.NEAREST
FAULTS = {
    "bright image": ("scale", [7], lambda i: (image() * (255 if i == 7 else 1), i % 5)),
    "bright images": ("scale", EVERY[::4], lambda i: {"x": image() * (1 if i % 4 else 255)}),
    "dim image": ("scale", [7], lambda i: (image() * (1 if i == 7 else 255), i % 5)),
    "bright among normalised": ("scale", [7], lambda i: image() * 255 if i == 7 else image() - 0.5),
    "bright flat image": ("scale", [7], lambda i: image().ravel() * (255 if i == 7 else 1)),
    "label 99": ("label", [7], lambda i: (image(), 99 if i == 7 else i % 10)),
    "label -1": ("label", [7], lambda i: {"x": image(), "label": -1 if i == 7 else i % 3}),
    "label as a tensor": (
        "label",
        [7, 9],
        lambda i: (i, torch.tensor(255 * (i in (7, 9)) + i % 2)),
    ),
    "label as a float": ("label", [7], lambda i: (image(), np.array([50.0 if i == 7 else i % 4]))),
    "label as text": (
        "label",
        [7],
        lambda i: (image(), "Cat " if i == 7 else ["cat", "dog"][i % 2]),
    ),
    "label in a mask": (
        "label",
        [7],
        lambda i: (image(), R.integers(78 if i == 7 else 3, size=99)),
    ),
    "no tokens": ("empty", [7], lambda i: {"input_ids": tokens(0 if i == 7 else 1 + i).tolist()}),
    "no text": ("empty", [7], lambda i: {"text": "" if i == 7 else f"review {i}", "label": i % 2}),
    "no frames": ("empty", [7], lambda i: (R.random((0 if i == 7 else 5 + i, 4)), i % 2)),
    "black image": ("empty", [7], lambda i: (image() * (i != 7), i % 2)),
    "long document": ("huge", [7], lambda i: tokens(9000 if i == 7 else 10 + i)),
    "long text": ("huge", [7], lambda i: f"{i} " * (9000 if i == 7 else 20)),
    "copied image": ("duplicates", [7, 40], lambda i: (TWIN if i in (7, 40) else image(), 0)),
    "copy with another id": (
        "duplicates",
        [7, 40],
        lambda i: {"id": i, "image": TWIN if i in (7, 40) else image()},
    ),
    "copy with another label": (
        "duplicates",
        [7, 40],
        lambda i: (TWIN if i in (7, 40) else image(), i % 5),
    ),
    "copied row": (
        "duplicates",
        [7, 40],
        lambda i: TWIN[0, 0, :8] if i in (7, 40) else R.random(8, "float32"),
    ),
    "label under another key": ("label", [7], lambda i: {"intent": 99 if i == 7 else i % 5}),
    "blank text": ("empty", [7], lambda i: {"text": " \n" if i == 7 else f"review {i}"}),
    "image divided twice": ("scale", [7], lambda i: (image() / (255 if i == 7 else 1), i % 5)),
    "images divided twice": ("scale", EVERY, lambda i: (image() / 255, i % 5)),
    "divided mask": ("mask", EVERY, lambda i: {"x": image(20), "mask": mask(NEAREST, 1) / 255}),
    "divided mask in a tuple": ("mask", EVERY, lambda i: (image(20), mask(NEAREST, 3) / 255)),
    "box of no width": ("boxes", [7], lambda i: {"boxes": np.array([[7, 2, 7 + abs(i - 7), 9]])}),
    "mask in a tuple": ("mask", EVERY, lambda i: (image(20), mask(SMOOTH)[None])),
    "masks in a batch": (
        "mask",
        EVERY,
        lambda i: (R.random((2, 3, 20, 20)), np.stack([mask(SMOOTH)] * 2)),
    ),
    "binary mask": ("mask", EVERY, lambda i: {"image": image(20), "segMask": mask(SMOOTH, 1)}),
    "bicubic mask": ("mask", EVERY, lambda i: {"x": image(20), "y": mask(Image.BICUBIC, 7)}),
    "one mask": ("mask", [7], lambda i: (image(20), mask(SMOOTH if i == 7 else NEAREST, 1))),
    "ignored": ("ignored", [7], lambda i: language(0, prompt=20 if i == 7 else 5)),
    "ignored lists": ("ignored", EVERY, lambda i: as_lists(language(0, prompt=20))),
    "ignored in a tuple": ("ignored", [7], lambda i: (*language(0, 20 * (i == 7)).values(),)),
    "shifted": ("shifted", EVERY, lambda i: language(1)),
    "shifted and padded": ("shifted", EVERY, lambda i: as_lists(language(1, 6, i))),
    "shifted attributes": ("shifted", EVERY, lambda i: types.SimpleNamespace(**language(1))),
    "shifted in part": ("shifted", EVERY[50:], lambda i: language(int(i >= 50))),
    "sized boxes": ("boxes", EVERY, lambda i: (image(32), {"boxes": sized_boxes(1 + i % 4)})),
    "boxes as lists": ("boxes", EVERY, lambda i: {"bbox": [[30 + i, 20.5, 8, 9], [1, 2, 3, 4]]}),
    "unnamed boxes": ("boxes", EVERY, lambda i: (image(32), sized_boxes(3))),
    "one box": ("boxes", [7], lambda i: {"boxes": sized_boxes(2) if i == 7 else boxes(2, False)}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_warning_names_its_samples_and_leaves_ok_alone(fault):
    kind, indices, make = FAULTS[fault]
    report = tc.audit([make(i) for i in EVERY], ...)
    assert warned(report) == [(kind, indices)] and report.ok
    assert f"Warning: {report.warnings[0]}" in str(report) and "ok, 1 warning" in str(report)


@pytest.mark.parametrize("fault", ["bright image", "label -1", "copied image", "shifted"])
@pytest.mark.parametrize("workers", [0, 2])
def test_shuffled_loader_gives_the_same_indices(fault, workers):
    kind, indices, make = FAULTS[fault]
    data = Subset([make(i) for i in EVERY], EVERY[::-1])
    (warning,) = tc.audit(DataLoader(data, 8, shuffle=True, num_workers=workers)).warnings
    assert (warning.kind, sorted(warning.indices)) == (kind, indices)


@pytest.mark.parametrize("fault", ["bright image", "label 99", "mask in a tuple", "shifted"])
def test_pipelines_and_batches_give_the_same_warning(fault):
    import keras
    import tensorflow as tf

    kind, indices, make = FAULTS[fault]
    columns = tf.nest.map_structure(lambda *parts: np.stack(parts), *map(make, EVERY))
    data = tf.data.Dataset.from_tensor_slices(columns)

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return tf.nest.map_structure(lambda part: part[8 * index : 8 * index + 8], columns)

    mapped = data.batch(8).map(lambda *parts: parts if len(parts) > 1 else parts[0])
    for source in (data, data.shuffle(60).repeat(2).batch(8), mapped, Batches()):
        assert warned(tc.audit(source)) == [(kind, indices)]


@pytest.mark.parametrize("form", [None, "torch", "numpy"])
def test_hugging_face_dataset_with_shifted_labels(form):
    import datasets

    for shift in (0, 1):
        table = datasets.Dataset.from_list([as_lists(language(shift)) for _ in EVERY])
        assert warned(tc.audit(table.with_format(form))) == [("shifted", EVERY)] * shift


@pytest.mark.parametrize("shift", [0, 1])
def test_labels_that_the_collate_function_shifts(shift):
    def collate(rows):
        runs = torch.tensor(np.stack(rows))
        return {"input_ids": runs[:, :-1], "labels": runs[:, shift : 19 + shift]}

    report = tc.audit(DataLoader([tokens(20) for _ in EVERY], 8, collate_fn=collate))
    assert warned(report) == [("shifted", EVERY)] * shift


@pytest.mark.parametrize("kind", ["lost", "prompt", "masked"])
def test_labels_that_the_collate_function_ignores(kind):
    def collate(rows):
        ids = torch.tensor(np.stack(rows))
        kept = {"lost": ids < 0, "prompt": torch.arange(8) > 4, "masked": ids % 7 == 0}[kind]
        inputs = torch.where(kept, 4, ids) if kind == "masked" else ids
        return {"input_ids": inputs, "labels": torch.where(kept, ids, -100)}

    report = tc.audit(DataLoader([tokens(8) for _ in EVERY], 8, collate_fn=collate))
    assert warned(report) == [("ignored", EVERY)] * (kind == "lost")


def erased(picture):
    picture[:, 3:9, 2:10] = R.normal(size=(3, 6, 8))
    return picture


@pytest.mark.parametrize(
    "augment",
    [
        lambda x: x + R.normal(0, 0.05, x.shape).astype("float32"),
        lambda x: x + R.normal(0, 0.4, x.shape).astype("float32"),
        erased,
        lambda x: erased(x) if R.random() < 0.5 else x,
        lambda x: x[:, 2:14, 3:15],
    ],
)
@pytest.mark.parametrize("darkness", [1, 6])
def test_augmented_training_set_has_no_other_scale_or_size(augment, darkness):
    train = [augment(image() ** darkness) for _ in range(200)]
    assert not tc.audit(train, against=[image() ** darkness for _ in EVERY]).warnings


@pytest.mark.parametrize("darkness", [1, 6])
def test_training_set_that_alone_is_normalised_has_another_scale(darkness):
    pictures = np.stack([image() ** darkness for _ in range(200)])
    train = (pictures[:140] - pictures.mean()) / pictures.std()
    assert warned(tc.audit(train, against=pictures[140:])) == [("scale", [])]


@pytest.mark.parametrize("trend", [np.linspace(-2, 2, 900), np.linspace(-7, 2, 900)])
@pytest.mark.parametrize("shape", [(24,), (24, 1)])
def test_series_with_a_trend_has_no_other_scale_later_on(trend, shape):
    for series in (trend + R.normal(0, 0.02, 900), np.exp(4 * trend)):
        windows = [(series[i : i + 24].reshape(shape), series[i + 24]) for i in range(870)]
        assert not tc.audit(windows[:720], against=windows[720:]).warnings


def uneven(least=1):
    return tokens(least + int(R.lognormal(2.5, 1.8))) % 50


def padded():
    ids = uneven()[:64] + 1
    filled = np.pad(ids, (0, 64 - len(ids)))
    labels = np.where(filled, filled, -100)
    return {"input_ids": filled, "attention_mask": (filled > 0) * 1, "labels": labels}


def masked_language():
    ids = tokens(30)
    chosen = (R.random(30) < 0.15) | (np.arange(30) == 3)
    return {"input_ids": np.where(chosen, 4, ids), "labels": np.where(chosen, ids, -100)}


def centred(count):
    return np.hstack([R.uniform(0.3, 0.7, (count, 2)), R.uniform(0.05, 0.4, (count, 2))])


def instruction(i, has_input):
    given = "word " * (400 if i == 6 else 2) * bool(has_input)
    return {"instruction": f"Say what {i} is for.", "input": given, "output": "Well, " * 9}


HEALTHY = {
    "uneven tokens": lambda i: {"input_ids": uneven().tolist(), "label": i % 2},
    "heavy-tailed lengths": lambda i: tokens(1 + int(5 * R.pareto(1.2))),
    "short and long rows": lambda i: tokens(3000 if i % 25 == 0 else 8),
    "padded rows": lambda i: padded(),
    "rare classes": lambda i: (image(), int(min(R.zipf(1.8), 30)) - 1),
    "last class once": lambda i: (image(), 10 if i == 7 else i % 10),
    "classes with gaps": lambda i: (image(), [1, 2, 3, 17, 44, 90][min(R.geometric(0.6), 6) - 1]),
    "rare anomalies": lambda i: (image(), -1 if i == 7 else 1),
    "unlabelled share": lambda i: (image(), -1 if i % 4 else i % 3),
    "counts": lambda i: (image(), int(R.pareto(1.5) * 3)),
    "rounded targets": lambda i: (image(), round(R.normal(5, 2))),
    "index after the label": lambda i: (image(), i % 3, i),
    "dark images": lambda i: image() * 255 * R.random() ** 3,
    "loud signals": lambda i: R.normal(size=(8, 16)) * R.lognormal(0, 2),
    "spectrograms": lambda i: R.random((16, 16)) * R.lognormal(-1, 2),
    "void in a few masks": lambda i: (image(20), mask(NEAREST, 255 if i % 40 == 0 else 1)),
    "void in integer masks": lambda i: (image(20), mask(NEAREST, 255 if i == 7 else 2).astype(int)),
    "empty masks": lambda i: {"image": image(20), "mask": mask(NEAREST) * (i != 7)},
    "depth": lambda i: (image(20), blob() * (R.random((20, 20)) < 0.3)),
    "clipped depth": lambda i: {"image": image(20), "depth": np.minimum(blob(), 5)},
    "clipped depth in a tuple": lambda i: (image(20), np.minimum(blob(), 5)),
    "depth clipped at both ends": lambda i: {"x": image(40), "y": np.clip(blob(40) - 6, 0, 14)},
    "clipped depth with holes": lambda i: (image(20), np.minimum(blob(), 6) * (blob() > 3)),
    "clipped sparse depth": lambda i: (image(20), np.minimum(blob(), 8) * (image(20)[0] < 0.3)),
    "rare class after a gap": lambda i: (image(), 20 if i % 50 == 7 else i % 5),
    "one sample after a gap": lambda i: (image(), 9 if i == 7 else i % 3),
    "sparse ids": lambda i: (image(), 1000 + 37 * i if i % 40 == 0 else i % 3),
    "lists of sparse ids": lambda i: (image(), np.array([0, 1, 2 if i % 40 else 500 + i])),
    "ids behind the label": lambda i: (image(), i % 2, 999 if i == 7 else i % 4),
    "input that is usually empty": lambda i: instruction(i, i % 5 < 2),
    "input that is seldom empty": lambda i: instruction(i, i % 40),
    "input that is seldom there": lambda i: instruction(i, i % 6 == 0),
    "single characters": lambda i: " " if i % 40 == 0 else "abc"[i % 3],
    "heat map": lambda i: (image(20), np.exp(-(blob() ** 2) / 4)),
    "alpha matte": lambda i: (image(20), np.clip(6 - blob(), 0, 1)),
    "soft mask": lambda i: {"image": image(20), "mask": 1 / (1 + np.exp(blob() / 3 - 2))},
    "additive mask": lambda i: {"x": image(), "mask": np.triu(np.full((8, 8), -1e9 - 0.5))},
    "denoising": lambda i: (image() * 255, image() * 255),
    "soft labels": lambda i: {"x": image(), "labels": R.dirichlet(np.ones(4))},
    "next tokens by hand": lambda i: (*language(1).values(),),
    "shifted targets": lambda i: language(1, keys=("input_ids", "targets")),
    "masked prompt": lambda i: language(0, prompt=19),
    "masked language": lambda i: masked_language(),
    "translation": lambda i: {"input_ids": tokens(9), "labels": tokens(3 + i % 9)},
    "binary tags": lambda i: {"input_ids": R.integers(2, size=6), "labels": R.integers(2, size=6)},
    "corners": lambda i: (image(32), {"boxes": boxes(0 if i == 7 else 1 + i % 5, False)}),
    "padded corners": lambda i: {"boxes": np.vstack([boxes(2, False), -np.ones((2, 4))])},
    "named format": lambda i: {"image": image(32), "boxes_xywh": sized_boxes(2)},
    "COCO": lambda i: (image(32), [{"bbox": [20, 20, 5, 5], "category_id": 1}] * (i % 3)),
    "YOLO": lambda i: {"image": image(), "boxes": centred(2)},
    "quaternions": lambda i: (image(32), R.normal(size=4)),
    "four scores": lambda i: (image(32), R.random(4) * 10),
    "captcha": lambda i: (image(20), R.integers(10, size=4)),
    "one-hot labels": lambda i: (image(), np.eye(4)[i % 4]),
    "labels alone": lambda i: i % 10,
    "survey answers": lambda i: (R.integers(3, size=5).astype("float32"), i % 2),
    "short replies": lambda i: {"text": R.choice(["yes", "no", "thank you"]).item(), "note": ""},
    "constant images": lambda i: (np.full((3, 8, 8), 0.5), i % 2),
    "questions on one image": lambda i: {"image": TWIN, "question": f"what is at {i}?"},
    "places in one image": lambda i: (TWIN, i),
    "flips of one image": lambda i: np.roll(TWIN[:, ::-1] if i % 2 else TWIN, i // 2),
    "a dot that moves": lambda i: np.eye(900, dtype="float32")[i].reshape(30, 30),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_data_draws_nothing(name):
    samples = [HEALTHY[name](i) for i in range(300)]
    report = tc.audit(samples[:220], ..., against=samples[220:])
    assert (report.warnings, report.findings) == ([], [])


@pytest.mark.parametrize(
    "name", ["iris", "wine", "digits", "diabetes", "breast_cancer", "linnerud"]
)
def test_bundled_sets_draw_nothing_however_they_are_split(name):
    load = getattr(bundled, f"load_{name}")
    X, y = load(return_X_y=True)
    forms = [(X, y), (StandardScaler().fit_transform(X), y), (PCA(2).fit_transform(X), y)]
    assert tc.audit((X, y)).checked == len(X) and not tc.audit(X).warnings
    for seed in range(12 if name == "iris" else 1):
        for pair in [*forms, load(return_X_y=True, as_frame=True)][: 1 if name == "digits" else 4]:
            X_train, X_test, y_train, y_test = train_test_split(*pair, random_state=seed)
            report = tc.audit((X_train, y_train), against=(X_test, y_test))
            assert report.ok and report.warnings == []


def test_index_that_a_subset_repeats_is_no_duplicate():
    assert not tc.audit(Subset([image() for _ in range(9)], [0, 1, 2, 2, 2])).warnings


def test_warning_shows_in_a_notebook_in_json_and_after_pickling():
    report = tc.audit([FAULTS["label 99"][2](i) for i in EVERY])
    text = "Sample 7: sample[1] has the stray label 99. The other labels are 0 to 9."
    assert report.warnings == [text] and text in report._repr_html_()
    (entry,) = json.loads(json.dumps(as_data(report)))["warnings"]
    assert (entry["message"], entry["kind"], entry["indices"]) == (text, "label", [7])
    assert warned(pickle.loads(pickle.dumps(report))) == [("label", [7])]


def test_warning_of_many_samples_lists_the_first_and_counts_all():
    (warning,) = tc.audit([language(1) for _ in range(1100)]).warnings
    assert (warning.indices, warning.sample_count) == (list(range(1000)), 1100)


@pytest.mark.parametrize("dtype", ["float64", "float32", "uint8"])
def test_hash_tells_apart_arrays_that_differ_only_in_sign_or_place(dtype):
    arrays = np.ones((600, 4100), dtype)
    for row in arrays:
        row[R.choice(200, 4, replace=False)] = 0 if dtype == "uint8" else -1
    assert len(set(map(hashing.hash_of_array, arrays))) == len(np.unique(arrays, axis=0))


def test_buffer_that_was_audited_can_still_grow():
    buffer = torch.zeros(4)
    assert tc.audit([buffer]).ok
    assert len(buffer.resize_(4000)) == 4000
