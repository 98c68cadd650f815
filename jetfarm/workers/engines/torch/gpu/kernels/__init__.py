"""Triton kernels, each beside the function that launches it.

No kernel is specialised on anything that changes from step to step, so none is compiled after start-up.
"""
