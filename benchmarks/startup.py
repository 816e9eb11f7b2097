"""What a program pays before its first call, measured in fresh interpreters."""

import statistics
import subprocess
import sys

from benchmarks.timing import duration, row

# No two of these contracts share a spec, so no cache answers for another.
DECLARATIONS = "\n".join(
    f"@tc.contract(x='float[b c {i}]', y='int64[b {i}] @x', returns='float[b {i}]')\n"
    f"def f{i}(x, y, scale=1.0): return x"
    for i in range(1000)
)


def seconds(statement: str, setup: str = "") -> float:
    program = (
        f"import time\n{setup}\ncode = compile({statement!r}, 'module', 'exec')\n"
        "start = time.perf_counter()\nexec(code)\nprint(time.perf_counter() - start)"
    )
    runs = (
        subprocess.run([sys.executable], input=program, capture_output=True, text=True, check=True)
        for _ in range(15)
    )
    return statistics.median(float(run.stdout) for run in runs)


def main() -> None:
    bare = seconds("import tensor_contracts")
    row("import tensor_contracts", duration(bare), "under 30 ms", bare < 0.03)
    loaded = seconds("from tensor_contracts import contract", "import numpy")
    row("and the first use of tc.contract", duration(loaded))
    declared = seconds(DECLARATIONS, "import tensor_contracts as tc; tc.contract")
    row(
        "declaring 1,000 contracts, 3,000 distinct specs",
        duration(declared),
        "under 150 ms",
        declared < 0.15,
    )


if __name__ == "__main__":
    main()
