"""`--dry-run`: what a run would send and cost, found with no weights and no farm."""

from jetfarm.cli.dry_run.facts import facts_of
from jetfarm.cli.dry_run.findings import Estimate, ModelFacts
from jetfarm.cli.dry_run.survey import estimate
from jetfarm.cli.dry_run.wording import describe

__all__ = ["Estimate", "ModelFacts", "describe", "estimate", "facts_of"]
