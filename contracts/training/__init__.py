"""Checks on a model as a whole: while it trains, and before."""
