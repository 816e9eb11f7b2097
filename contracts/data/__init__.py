"""Contracts on datasets, batches and samplers."""
