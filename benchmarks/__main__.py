"""`python -m benchmarks [name ...]` runs those benchmarks, or all, each in a process of its own."""

import os
import subprocess
import sys

NAMES = (
    "peers",
    "calls",
    "values",
    "startup",
    "graphs",
    "step",
    "annotations",
    "data",
    "audit",
    "watch",
    "deferred",
    "jax_step",
    "recording",
)

if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        print(f"\n{name}", flush=True)
        one_thread = {**os.environ, "OMP_NUM_THREADS": "1"}
        subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], env=one_thread, check=True)
