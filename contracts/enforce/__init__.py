"""Holding a call to its contract."""
