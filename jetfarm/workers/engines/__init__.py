"""Inference engines. Each is imported only when a worker asks for it."""
