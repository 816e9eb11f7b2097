"""Structures, `None`, datasets, and what is skipped."""

import asyncio
import contextlib
import gc
import weakref

import numpy as np
import pytest
import torch

import tensor_contracts as tc
from tests.infer.inferring import Inferred

X = np.ones((2, 5))


def inferred_from(tmp_path, source, *calls):
    def run(module):
        for call in calls:
            with contextlib.suppress(ValueError):
                module.f(*call)

    return Inferred(tmp_path, source, run)


@pytest.mark.parametrize(
    "source, calls, contract",
    [
        ("def f(x, y): ...", [[X, X], [X, None]], 'x="float[b d]", y="float[b d] | None"'),
        ("def f(x, y=None): ...", [[X, X], [X]], 'x="float[b d]", y="float[b d]"'),
        ("def f(x, y=None): ...", [[X]], 'x="float[b d]"'),
        ("def f(x):\n  if x is None: pass", [[X]], 'x="float[b d] | None"'),
        ("from typing import *\ndef f(x: Optional[object]): ...", [[X]], 'x="float[b d] | None"'),
        ("def f(x, y=0.5): ...", [[X], [X, X]], 'x="float[b d]", y="float[] | float[b d]"'),
        ("def f(mask): print(mask)", [[X]], 'mask="float[b t] | None"'),
        ("import numpy as np\ndef f(mask): np.fliplr(mask)", [[X]], 'mask="float[b t]"'),
        ("import numpy\ndef f(mask): numpy.fliplr(mask)", [[X]], 'mask="float[b t]"'),
        ("from pprint import pp\ndef f(mask): pp(mask)", [[X]], 'mask="float[b t] | None"'),
        ("def f(mask): print(-mask)", [[X]], 'mask="float[b t]"'),
        ("def f(x, y=0.5): ...", [[X, X]], 'x="float[b d]"'),
        (
            "def f(x, keep=True): return x, x if keep else None",
            [[X]],
            'x="float[b d]", returns=("float[b d]", "float[b d] | None")',
        ),
        (
            "def f(batch): batch.get('y')",
            [[{"x": X, "y": X, "name": "a", "n": 3}]],
            'batch={"x": "float[b d]", "y": "float[b d] | None"}',
        ),
        (
            "def f(batch): ...",
            [[{"x": X, "y": X}], [{"x": X}], [None]],
            'batch=tc.Spec({"x": "float[b d]", "y": "float[b d] | None"}) | None',
        ),
        ("def f(batch): x, y = batch", [[[X, X]]], 'batch=("float[b d]", "float[b d]")'),
        ("def f(x, states): ...", [[X, (X, X, X)]], 'x="float[b d]", states=tc.Each("float[b d]")'),
        (
            "def f(rewards, returns): return returns",
            [[X, X]],
            '"float[b d]", "float[b d]", returns="float[b d]"',
        ),
        ("def f(device, types): ...", [[X, X]], 'device="float[b d]", types="float[b d]"'),
    ],
)
def test_structure(tmp_path, source, calls, contract):
    inferred = inferred_from(tmp_path, source, *calls)
    assert inferred["f"] == contract
    for call in calls:
        inferred.module.f(*call)


def test_lists_that_agree_item_by_item(tmp_path):
    def given(*counts):
        return [np.ones((n, 4)) for n in counts], [np.ones(n, int) for n in counts]

    inferred = inferred_from(tmp_path, "def f(boxes, labels): ...", given(2, 5), given(*range(20)))
    assert inferred["f"] == (
        'boxes=tc.Each("float[?m 4]", length="n"), labels=tc.Each("int[?m]", length="n")'
    )
    inferred.module.f(*given(7))
    with pytest.raises(tc.ContractError, match=r"labels\[1\]"):
        inferred.module.f(given(2, 3)[0], given(2, 4)[1])


def test_field_of_a_dataclass_that_defaults_to_none_may_be_none(tmp_path):
    source = """
        import dataclasses

        @dataclasses.dataclass
        class Output:
            logits: object
            loss: object = None

        def f(x, trains=True):
            return Output(x, x.sum()) if trains else Output(x)
    """
    inferred = inferred_from(tmp_path, source, [X])
    assert inferred["f"].endswith('returns={"logits": "float[b d]", "loss": "float[] | None"}')
    inferred.module.f(X, False)


@pytest.mark.parametrize(
    "body",
    [
        "return (x, x) if other else x",
        "return x if other else (x, x)",
        "if other: return x\n  return x.mean()",
        "out = (x,)\n  if other: out += (x,)\n  return out",
    ],
)
def test_result_is_not_declared_if_another_return_gives_another_kind(tmp_path, body):
    inferred = inferred_from(tmp_path, f"def f(x, other=False):\n  {body}", [X])
    assert inferred["f"] == 'x="float[b d]"'
    assert "not seen to run" in inferred.why_skipped("the result of f")


def test_generators_coroutines_and_every_kind_of_method(tmp_path):
    source = """
        import functools

        def rows(x):
            yield from x

        async def later(x):
            return x

        class A:
            def __init__(self, table):
                self.table = table

            @staticmethod
            def plain(x): ...

            @classmethod
            def of(cls, x): ...

            @functools.cached_property
            def flipped(self):
                return self.table.T
    """

    def run(module):
        list(module.rows(X)), asyncio.run(module.later(X))
        module.A.plain(X), module.A.of(X), module.A(X).flipped

    inferred = Inferred(tmp_path, source, run)
    assert inferred["rows"] == 'x="float[b d]", returns="float[d]"'
    assert set(inferred.decorators) == {
        "rows",
        "later",
        "A.__init__",
        "A.plain",
        "A.of",
        "A.flipped",
    }
    run(inferred.module)


DATASETS = """
    import numpy as np
    import torch

    class Photos(torch.utils.data.Dataset):
        def __init__(self, size=8):
            self.size = size

        def __getitem__(self, index):
            return torch.rand(3, self.size, self.size + index), index

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for length in (4, 30):
                yield {"ids": [1] * length, "mask": [True] * length, "text": "a"}
"""


def test_datasets_get_a_contract_on_their_samples(tmp_path):
    inferred = Inferred(tmp_path, DATASETS, lambda m: [m.Photos()[0], m.Photos()[1], *m.Stream()])
    assert inferred["Photos"] == 'tc.dataset(("float[3 h w]", "int[]"))'
    assert inferred["Stream"] == (
        'tc.dataset({"ids": tc.Each("int[]", length="n"), "mask": tc.Each("bool[]", length="n")})'
    )
    assert inferred.module.Photos(32)[5][1] == 5 and len(list(inferred.module.Stream())) == 2


@pytest.mark.parametrize(
    "key", ['a"b', "a'b", "a\nb", '"}) or print(1) #', "back\\slash", "{x}", "naïve", "\ud800", ""]
)
def test_key_from_the_data_enters_the_source_as_a_literal(tmp_path, key):
    inferred = inferred_from(tmp_path, "def f(batch): ...", [{key: X}])
    inferred.module.f({key: X})
    with pytest.raises(tc.ContractError):
        inferred.module.f({key: X[0]})


def test_attribute_that_is_no_name_is_not_read(tmp_path):
    source = "class A:\n  def f(self, x): ..."

    def run(module):
        layer = module.A()
        setattr(layer, 'width}]") #', 5)
        layer.f(X)

    assert Inferred(tmp_path, source, run)["A.f"] == 'x="float[b d]"'


@pytest.mark.parametrize(
    "source, calls, what, why",
    [
        ("def f(x): ...", [], "f", "never called"),
        ("def f(x): ...", [[3]], "f", "no tensors"),
        ("def f(x): ...", [[np.float64(3)]], "f", "scalars"),
        ("def f(x): ...", [[X], ["text"]], "x of f", "different kinds"),
        ("def f(*x): ...", [[X]], "x of f", "*args"),
        ("def f(params): ...", [[{"w": X}]], "params of f", "a model"),
        ("def f(x): ...", [[{f"k{i}": X for i in range(20)}]], "x of f", "too many tensors"),
        ("def f(x): ...", [[{f"k{i}": X}] for i in range(300)], "f", "different structures"),
        ("def f(x): raise ValueError", [[X]], "f", "every call"),
        (
            "def f(x):\n  if x.ndim < 2: raise ValueError",
            [[X], [X[0]]],
            "f",
            "replace the ValueError",
        ),
        ("import sys\ndef f(x): sys._getframe(1)", [[X]], "f", "frame of its caller"),
        ("def f(x):\n  def g(y): ...\n  g(x)", [[X]], "f.g", "again and again"),
        ("import numpy\ndef f(n):\n  def g(y): ...\n  g(numpy.ones(n))", [[2]] * 5, "f.g", "again"),
        (
            "import tensor_contracts as t\n@t.contract('[...]')\ndef f(x): ...",
            [[X]],
            "f",
            "already",
        ),
        (
            "from jaxtyping import Float\nimport numpy\n"
            "V = Float[numpy.ndarray, 'a b']\ndef f(x: V): ...",
            [[X]],
            "f",
            "already",
        ),
        ("import torch\n@torch.jit.script\ndef f(x): return x", [[torch.ones(2)]], "f", "compiler"),
    ],
)
def test_what_is_skipped_is_listed_with_the_reason(tmp_path, source, calls, what, why):
    assert why in inferred_from(tmp_path, source, *calls).why_skipped(what)


def test_arguments_are_recorded_before_the_body_changes_them(tmp_path):
    inferred = inferred_from(tmp_path, "def f(batch): del batch['y']", [{"x": X, "y": X}])
    assert inferred["f"] == 'batch={"x": "float[b d]", "y": "float[b d]"}'


def test_recording_keeps_no_tensor_and_uses_up_no_iterator(tmp_path):
    def run(module):
        x, items = torch.ones(2, 3), iter([X])
        alive = weakref.ref(x)
        gc.disable()
        try:
            module.f(x, items)
            del x
            assert alive() is None and next(items) is X
        finally:
            gc.enable()

    assert Inferred(tmp_path, "def f(x, items): return {'x': x}", run).plan.count == 1
