"""A model that generates: checked first, and loaded only if the engine can run it."""

from pathlib import Path
from typing import Any

import torch
import transformers

from jetfarm.workers.engines.torch import families
from jetfarm.workers.engines.torch.attention import plugged_attention
from jetfarm.workers.engines.torch.model_files import ModelFiles

# Where a Gemma 3 that also reads images keeps its text model, as published and as transformers holds it.
_TEXT_MODEL_KEYS = {
    r"^language_model\.model\.": "model.",
    r"^language_model\.lm_head\.": "lm_head.",
    r"^model\.language_model\.": "model.",
}
_IMAGE_PARTS = ("vision_tower.", "multi_modal_projector.")


class Checkpoint(ModelFiles):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        transformers.AttentionInterface.register("jetfarm", plugged_attention)
        families.check_settings(name, self.settings())
        whole = self.read(transformers.AutoConfig.from_pretrained)
        self.config = families.text_config(name, whole)
        self._reads_images = self.config is not whole
        self._class = getattr(transformers, families.FAMILIES[self.config.model_type])
        self.shape = families.attention_shape(name, self.config)

    def count_parameters(self) -> int:
        with torch.device("meta"):
            return sum(parameter.numel() for parameter in self._class(self.config).parameters())

    def load_model(self, dtype: torch.dtype) -> Any:
        families.check_dtype(self.name, self.config, dtype)
        return self.load_weights(
            self._class,
            lambda key: key.removeprefix("model.").startswith(_IMAGE_PARTS),
            config=self.config,
            key_mapping=_TEXT_MODEL_KEYS if self._reads_images else None,
            dtype=dtype,
            attn_implementation="jetfarm",
        )

    def end_tokens(self, model: Any, tokenizer: Any) -> list[int]:
        """The generation config's; failing that the model's or the tokenizer's, or no answer would ever end."""
        if self._folder and Path(self._folder, "generation_config.json").exists():
            self.read(transformers.GenerationConfig.from_pretrained)  # loading the model passes over a broken one
        for holder in (model.generation_config, model.config, tokenizer):
            if (ends := getattr(holder, "eos_token_id", None)) not in (None, []):
                return [ends] if isinstance(ends, int) else list(ends or ())
        return []
