"""Benchmarks that anyone can repeat. docs/benchmarks.md gives the method and the figures."""
