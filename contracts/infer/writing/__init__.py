"""Putting contracts into source files."""
