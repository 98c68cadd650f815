"""What the fleet could do for a request. Policy only."""

from collections.abc import Iterable, Sequence

from jetfarm.ingest.gateway.refusals import Refusal
from jetfarm.ingest.openai_requests import Asked
from jetfarm.protocol.features import features_of
from jetfarm.protocol.fleet import Fleet, Lease

_ROUTES = {"chat": "chat completions", "completion": "completions", "embed": "embeddings", "rerank": "reranking"}
# The features that are not named after the parameter which asks for them.
_PARAMETERS = {"high_temperature": "temperature", "message_names": "messages", "late_system": "messages"}


def serving(fleet: Fleet, name: str) -> list[Lease]:
    """An alias' fallbacks count: the dispatcher spills over to them."""
    models = fleet.targets.get(name, [name])
    leases = (lease for lease in fleet.workers if lease.model in models and lease.role != "prefill")
    return [lease for lease in leases if lease.state == "serving"]


def able(leases: Sequence[Lease], asked: Asked) -> list[Lease]:
    """Raises Refusal if the model has workers and none of them ever could run the request."""
    of_kind = [lease for lease in leases if asked.kind in lease.kinds]
    if leases and not of_kind:
        message = f"The model {asked.model!r} does not serve {_ROUTES[asked.kind]}."
        raise Refusal(400, "unsupported_model", message, param="model")
    features = frozenset().union(*(features_of(part.body) for part in asked.parts))
    found = [lease for lease in of_kind if features.issubset(lease.features)] if features else of_kind
    if of_kind and not found:
        fewest = min((features.difference(lease.features) for lease in of_kind), key=len)
        feature = min(fewest)
        param = _PARAMETERS.get(feature, feature)
        if feature == "token_ids":
            param = "input" if asked.kind == "embed" else "prompt"
        message = f"Unsupported parameter `{param}`: no worker of {asked.model!r} offers `{feature}`."
        raise Refusal(400, "unsupported_parameter", message, param=param)
    return found


def interactive_room(leases: Iterable[Lease], first_token_s: float) -> int:
    """The interactive sequences that could start now, on workers whose first tokens have been coming in time."""
    return sum(max(lease.slots - lease.urgent_slots, 0) for lease in leases if lease.latency_s <= first_token_s)
