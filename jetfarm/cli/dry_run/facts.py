"""What a dry run takes a model to be: the standing farm's word if there is one, and otherwise the config's."""

from jetfarm.cli.dry_run.findings import ModelFacts
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.config import Config, ModelSettings
from jetfarm.dispatcher.aliases import Aliases
from jetfarm.protocol.about import About


def facts_of(name: str, config: Config, flags: EngineFlags, about: About | None) -> ModelFacts:
    """An alias is taken for the first of its models."""
    served, *others = about.served if about else Aliases(config).served(name, "bulk", [])
    settings = config.models.get(served.model, ModelSettings())
    forwarded = flags.forwards or (settings.only_providers and not flags.loads)
    source = None if forwarded else settings.source or served.model
    only_torch = (flags.engine or settings.engine or "torch") == "torch" and not (others or settings.providers)
    return ModelFacts(source, served.price, served.context_tokens or None, only_torch and not served.kinds)
