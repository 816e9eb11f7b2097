"""Train a PyTorch CNN and a Keras model under one loss contract, then make three mistakes."""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"

import re
import textwrap
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, Dataset

import tensor_contracts as tc

# One contract for both losses. Keras hands labels over as floats, hence `real`.
loss_contract = tc.contract(
    labels="real[b] in [0, c)", logits="float[b c] finite", returns="float[b] finite"
)


@loss_contract
def torch_loss(labels: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(logits, labels, reduction="none")


@loss_contract
def keras_loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)


@tc.dataset(("torch.float32[1 8 8] in [0, 1]", "int64[] in [0, 10)"))
class Digits(Dataset):
    def __init__(self, images: np.ndarray, labels: np.ndarray) -> None:
        self.images, self.labels = torch.as_tensor(images)[:, None], torch.as_tensor(labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        return self.images[index], self.labels[index]


class CNN(nn.Module):
    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.classes = classes
        self.layers = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(16 * 4 * 4, classes),
        )

    @tc.contract("self.dtype[b 1 8 8]", returns="float[b {self.classes}]", device="self")
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images)


def train_torch(images: np.ndarray, labels: np.ndarray) -> CNN:
    torch.manual_seed(0)
    model = CNN()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(8):
        for x, y in DataLoader(Digits(images, labels), 64, shuffle=True):
            optimizer.zero_grad()
            torch_loss(y, model(x)).mean().backward()
            optimizer.step()
    return model


def train_keras(images: np.ndarray, labels: np.ndarray) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.layers.Flatten(), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
    )
    # A graph, but not XLA's, which Keras prefers on a GPU and which can check no values.
    model.compile(keras.optimizers.Adam(0.01), keras_loss, jit_compile=False)
    batches = tf.data.Dataset.from_tensor_slices((images, labels)).batch(64)
    model.fit(batches, epochs=8, verbose=0, shuffle=False)
    return model


def show(mistake: str, attempt: Callable[[], Any]) -> None:
    print(f"\n{mistake}\n")
    try:
        attempt()
    except tc.ContractError as error:
        print(textwrap.indent(f"ContractError: {error}", "    "))
    except tf.errors.InvalidArgumentError as error:  # TensorFlow adds a stack for the op
        ours = re.findall(r"Contract violated.*", error.message)[-1]
        print(f"    InvalidArgumentError, from the running graph: [{ours}")
    else:
        raise SystemExit("The mistake was not caught.")


def main() -> None:
    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        digits.images.astype("float32") / 16, digits.target, random_state=0
    )
    cnn, dense = train_torch(images, labels), train_keras(images, labels)
    logits = {
        "PyTorch CNN": cnn(torch.as_tensor(test_images)[:, None]).detach().numpy(),
        "Keras model in graph mode": dense.predict(test_images, verbose=0),
    }
    for name, scores in logits.items():
        print(f"{name}: accuracy {np.mean(scores.argmax(1) == test_labels):.1%}")

    unscaled = images.copy()
    unscaled[181] *= 16
    show("Mistake 1: one image was never scaled.", lambda: train_torch(unscaled, labels))
    channels_last = torch.as_tensor(test_images)[..., None]
    show("Mistake 2: the CNN is given channels last.", lambda: cnn(channels_last))
    show("Mistake 3: Keras gets labels counted from 1.", lambda: train_keras(images, labels + 1))


if __name__ == "__main__":
    main()
