"""`make gpflow`: how many of GPflow's check_shapes specs translate, and whether they then agree.

It takes the folder that holds GPflow's wheel. The wheel is read as source, and never imported.
"""

import ast
import collections
import random
import sys
import zipfile
from pathlib import Path

import tensor_contracts as tc
from tests.migration import comparison

CALLS = 200  # for each function
LEAST_TRANSLATED = 0.99


def decorated(wheel):
    """The place, the parameters and the specs of each function under `@check_shapes`."""
    with zipfile.ZipFile(wheel) as archive:
        files = [name for name in archive.namelist() if name.startswith("gpflow/")]
        trees = {name: ast.parse(archive.read(name)) for name in files if name.endswith(".py")}
    for file, tree in trees.items():
        for function in ast.walk(tree):
            for decorator in getattr(function, "decorator_list", ()):
                if ast.unparse(getattr(decorator, "func", decorator)) == "check_shapes":
                    arguments = [n.arg for n in ast.walk(function.args) if isinstance(n, ast.arg)]
                    texts = [ast.literal_eval(text) for text in decorator.args]
                    yield f"{file}:{function.lineno} {function.name}", arguments, texts


def _shapes(value):
    return list(map(_shapes, value)) if type(value) is tuple else getattr(value, "shape", value)


def main(folder):
    (wheel,) = Path(folder).glob("gpflow-*.whl")
    specs, calls, rng = collections.Counter(), collections.Counter(), random.Random(0)
    for place, parameters, texts in decorated(wheel):
        try:
            found = list(comparison.verdicts(texts, parameters, rng, CALLS))
        except tc.SpecError as error:
            specs["refused"] += len(texts)
            print(f"Not translated: {place} {texts}\n    {str(error).splitlines()[0]}")
            continue
        specs["translated"] += len(texts)
        calls.update((theirs, ours) for _, theirs, ours in found)
        if differing := [one for one in found if one[1] != one[2]]:
            call, theirs, _ = differing[0]
            shapes = {name: _shapes(x) for name, x in call.items() if x is not None}
            print(f"{len(differing)} verdicts differ: {place} {texts}")
            print(f"    check_shapes {'passes' if theirs else 'refuses'} {shapes}")
    share = specs["translated"] / specs.total()
    print(f"{wheel.name}: {specs['translated']} of {specs.total()} specs translate ({share:.1%}).")
    print(
        f"Of {calls.total():,} calls, both pass {calls[True, True]:,} and both refuse "
        f"{calls[False, False]:,}. Only check_shapes passes {calls[True, False]:,}, and only "
        f"the contract passes {calls[False, True]:,}."
    )
    return 0 if share >= LEAST_TRANSLATED else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
