"""Writing contracts from what a run shows: `tensor-contracts infer` and `tc.record`."""
