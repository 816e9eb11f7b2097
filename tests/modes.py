"""The ways to run a function. A framework that is missing fails here; nothing is skipped."""

import importlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_CONVERTERS = {
    "numpy": ("numpy", "asarray"),
    "torch": ("torch", "as_tensor"),
    "tensorflow": ("tensorflow", "constant"),
    "jax": ("jax.numpy", "asarray"),
}


class Mode(NamedTuple):
    framework: str
    run: Callable
    checks_values: bool = True

    def convert(self, array):
        module, name = _CONVERTERS[self.framework]
        return getattr(importlib.import_module(module), name)(array)

    def tensor(self, *shape, of=None, dtype=None):
        array = np.ones(shape) if of is None else np.asarray(of)
        narrow = {"f": "float32", "i": "int32"}.get(array.dtype.kind)
        return self.convert(array.astype(dtype or narrow or array.dtype))


def call(function, *args):
    return function(*args)


def call_again(function, *args):
    """The second call meets the fast path that the first has made."""
    function(*args)
    return function(*args)


def torch_compile(dynamic):
    def run(function, *args):
        import torch

        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")(*args)

    return run


def torch_export(strict):
    def run(function, *args):
        import torch

        class Module(torch.nn.Module):
            def forward(self, *args):
                return function(*args)

        return torch.export.export(Module(), args, strict=strict).module()(*args)

    return run


def tf_function(hide, jit_compile=False):
    def run(function, *args):
        import tensorflow as tf

        def hidden(x):
            if not tf.is_tensor(x):
                return x
            return tf.TensorSpec(None if hide == "rank" else [None] * x.shape.rank, x.dtype)

        traced = tf.function(function, jit_compile=jit_compile)
        return traced.get_concrete_function(*tf.nest.map_structure(hidden, args))(*args)

    return run


def jax_jit(function, *args):
    import jax

    result = jax.block_until_ready(jax.jit(lambda *args: function(*args))(*args))
    return result


MODES = {
    **{name: Mode(name, call_again) for name in _CONVERTERS},
    "torch-compile": Mode("torch", torch_compile(False)),
    "torch-dynamic": Mode("torch", torch_compile(True)),
    "torch-export": Mode("torch", torch_export(False)),
    "tf-unknown-sizes": Mode("tensorflow", tf_function("sizes")),
    "tf-unknown-rank": Mode("tensorflow", tf_function("rank")),
    "tf-xla": Mode("tensorflow", tf_function("sizes", jit_compile=True), checks_values=False),
    "jax-jit": Mode("jax", jax_jit),
}
EAGER = list(_CONVERTERS)
