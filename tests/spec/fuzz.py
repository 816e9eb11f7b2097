"""Fuzzing the parser with atheris: `make fuzz`. What it finds belongs in `test_parser.py`."""

import contextlib
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["tensor_contracts"]):
    import tensor_contracts as tc
    from tensor_contracts.enforce import decorator  # noqa: F401

SEEDS = (
    "torch.float32|bf16[*#batch, 2*d (h d) min(a,b) _ -1] @cuda:1 finite | None",
    "x.dtype[... {self.cfg['k'][0]} ?n rows=3 t**2] @x in [0, c) or -100 sums to 1 over -1",
    "'custom'[{len(x)} h//2 t-1] in (-inf, 1e-3]",
    "0 < t <= {self.n} and d % 8 == 0",
)


def one_input(data):
    text = data.decode("utf-8", "replace")
    with contextlib.suppress(tc.SpecError):
        tc.contract("[t d]", require=text)(lambda self, x: x)
    try:
        spec = tc.Spec(text)
    except tc.SpecError:
        return
    assert eval(repr(spec), {"tc": tc}) == spec
    with contextlib.suppress(tc.SpecError):
        tc.contract(tc.Each(spec))(lambda self, x: x)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_text(seed)
        atheris.Setup([*sys.argv, "-timeout=2", "-max_len=2100", corpus], one_input)
        atheris.Fuzz()
