"""One seed from start to verdict: the storm, the calm in which the farm must settle, and the checks."""

import asyncio
import traceback
from collections import Counter
from dataclasses import dataclass

from tests.simulation.checks import Checks, unseen
from tests.simulation.faults import Storm
from tests.simulation.history import History, key_of
from tests.simulation.workload import Workload
from tests.simulation.world import World

SETTLE_S = 120.0


@dataclass
class Outcome:
    seed: int
    violations: list  # of (the promise's name, what went wrong)
    counts: Counter
    fingerprint: str

    def report(self):
        lines = [f"  {promise}: {text}" for promise, text in self.violations]
        replay = f"Replay it with: python -m tests.simulation --seed {self.seed} --trace"
        return "\n".join([f"Seed {self.seed} broke a promise.", *lines, replay])


def simulate(seed, detail=0):
    world = World(seed, detail)
    workload, history = Workload(world), History(world)
    world.trace.note("settings", f"{world.config.streams} {world.config.dispatcher} {world.config.worker}")
    with world.installed():
        violations = world.loop.run(_play(world, workload, history)) or []
    for who, error in world.loop.errors:
        violations.append(("died", f"{who}: {''.join(traceback.format_exception(error))}"))
    return Outcome(seed, violations, world.counts, world.network.fingerprint.hexdigest())


async def _play(world, workload, history):
    world.start_farm()
    workload.start()
    await Storm(world).run()
    gives_up_s = world.loop.now_s + SETTLE_S
    while (unfinished := _unfinished(world, workload)) and world.loop.now_s < gives_up_s:
        await asyncio.sleep(0.5)
    history.count()
    world.counts["virtual seconds"] += round(world.loop.now_s)
    stuck = [("stuck", f"{SETTLE_S:.0f} s after the last fault, {unfinished}")] if unfinished else []
    return Checks(world, workload, history).violations() + stuck


def _unfinished(world, workload):
    """What keeps the farm from being at rest, if anything does."""
    if len(workload.accepted) < len(workload.orders):
        return "a submit has not returned"
    if jobs := world.stream("JOBS").messages:
        return f"JOBS still holds {list(jobs)}"
    if running := [process.name for process, engine in world.workers.values() if engine.busy and not process.dead]:
        return f"{running} still run jobs"
    results = world.stream("RESULTS")
    ledger = results.consumers.get("ledger")
    if ledger is None or ledger.unacked or ledger.unread():
        return "the ledger is behind"
    # Whoever comes for a result after retention waits for a new job of that name.
    purged = {key_of(stored.subject) for stored in results.history if stored.seq not in results.messages}
    if waiting := [seen.order.id for seen in workload.sightings if not seen.ended and seen.order.key not in purged]:
        return f"callers still wait for {waiting}"
    if not workload.overtaken and unseen(world, workload):
        return "the subscription is behind"
    return None
