"""Repairs to vLLM's CPU worker. They run in the process that holds the model."""

import os
from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker


class SeedSafeWorker(CPUWorker):  # type: ignore[misc]
    """vLLM samples for a prompt that is still unfinished, and then rewinds its seeded generator.

    Only a CUDA generator can be rewound, so on a CPU that ends the engine. Here such a prompt's generator sits out.
    """

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> Any:
        """NixlConnector binds the thread that creates it to one core, the same for every worker. It is the model's."""
        cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
        try:
            return super().initialize_from_config(*args, **kwargs)
        finally:
            if cpus:
                os.sched_setaffinity(0, cpus)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        unfinished = getattr(self.model_runner, "discard_request_mask", None)
        if unfinished is None:  # vLLM's second model runner keeps no generators
            return super().sample_tokens(*args, **kwargs)
        generators = self.model_runner.input_batch.generators
        withheld = {row: generators.pop(row) for row in list(generators) if unfinished.np[row]}
        try:
            return super().sample_tokens(*args, **kwargs)
        finally:
            generators.update(withheld)
