"""Triton kernels, each beside the function that launches it.

No kernel is specialised on anything that changes from step to step, so none is compiled after start-up.
"""

import atexit
import gc

atexit.register(gc.unfreeze)  # the engine freezes what start-up made, and Triton would report its share as leaked
