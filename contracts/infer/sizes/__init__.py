"""From recorded calls to a contract: which axes share a size, and what to call it."""
