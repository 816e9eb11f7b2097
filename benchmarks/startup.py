"""What a program pays before its first call, measured in fresh interpreters."""

import os
import subprocess
import sys
import tempfile

from benchmarks.timing import duration, row


def declarations(kinds: int) -> str:
    """1,000 contracts on three tensors, which share `kinds` sets of specs."""
    return "\n".join(
        f"@tc.contract(x='float[b c {n}]', y='int64[b {n}] @x', returns='float[b {n}]')\n"
        f"def f{i}(x, y, scale=1.0): return x"
        for i in range(1000)
        for n in [i % kinds]
    )


def seconds(statement: str, setup: str = "") -> float:
    """The quickest of 15 runs, with cached bytecode, as an installed package has."""
    program = (
        f"import time\n{setup}\ncode = compile({statement!r}, 'module', 'exec')\n"
        "start = time.perf_counter()\nexec(code)\nprint(time.perf_counter() - start)"
    )
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        runs = [
            subprocess.check_output([sys.executable], input=program.encode(), env=env)
            for _ in range(15)
        ]
    return min(map(float, runs))


def main() -> None:
    bare = seconds("import tensor_contracts")
    row("import tensor_contracts", duration(bare), "under 30 ms", bare < 0.03)
    loaded = seconds("from tensor_contracts import contract", "import numpy")
    row("  and loading tc.contract", duration(loaded))
    for kinds in (100, 1000):
        declared = seconds(declarations(kinds), "import tensor_contracts as tc; tc.contract")
        work = f"declaring 1,000 contracts, {3 * kinds:,} distinct specs"
        row(work, duration(declared), "under 150 ms", declared < 0.15)


if __name__ == "__main__":
    main()
