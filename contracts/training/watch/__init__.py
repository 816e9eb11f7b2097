"""Checks on a model that declares nothing: the settings, and the words of a failure."""
