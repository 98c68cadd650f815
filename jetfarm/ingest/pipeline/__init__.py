"""Runs of several steps for each row, on the machinery of `bulk`. docs/pipelines.md describes the file."""
