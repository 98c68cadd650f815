"""Random kills and freezes. They overlap freely, except that NATS loses one node at a time and so keeps its quorum."""

import asyncio
import collections
import contextlib
import signal
import time


class Faults:
    def __init__(self, rng, deployment, cluster, postgres, say, rejoin_empty):
        self._rejoin_empty = rejoin_empty
        self.counts = collections.Counter()
        self._rng, self._deployment, self._cluster, self._postgres, self._say = rng, deployment, cluster, postgres, say
        self._hit = set()
        self._deck = []

    async def run(self, count, load, gap_s):
        """Faults and jobs keep pace with each other, so that every fault meets work."""
        async with asyncio.TaskGroup() as tasks:
            for number in range(count):
                kind, how, target = await self._draw()
                start, end = (load.jobs * part // count for part in (number, number + 1))
                for step in range(1, 11):
                    load.allowed = start + (end - start) * step // 10
                    await asyncio.sleep(gap_s / 10)
                    if step == 5:
                        tasks.create_task(self._inflict(kind, how, target))
                give_up_s = time.monotonic() + 120
                while len(load.accepted) < start and time.monotonic() < give_up_s:
                    await asyncio.sleep(0.1)

    async def _draw(self):
        """From a shuffled deck, so that even a short run meets every kind."""
        while True:
            if not self._deck:
                kinds = ("worker", "worker", "dispatcher", "ledger", "nats", "postgres")
                self._deck = [(kind, how) for kind in kinds for how in ("kill", "freeze")] + [("nats", "cut")]
                self._rng.shuffle(self._deck)
            for kind, how in self._deck:
                if kind in ("nats", "postgres"):
                    targets = [kind]
                else:
                    targets = [role for role in self._deployment.roles if role.name == kind]
                if free := [target for target in targets if target not in self._hit]:
                    self._deck.remove((kind, how))
                    self._hit.add(target := self._rng.choice(free))
                    return kind, how, target
            await asyncio.sleep(0.1)

    async def _inflict(self, kind, how, target):
        # Freezes fall on both sides of the 5 s lease.
        seconds = self._rng.uniform(0.2, 3) if how == "kill" else self._rng.uniform(1, 9)
        self.counts[f"{how} {kind}"] += 1
        if kind == "nats":
            node = self._rng.choice(self._cluster.nodes)
            self._say(f"{how} {node.folder.name} for {seconds:.1f} s")
            await self._hit_nats(how, node, seconds)
        else:
            self._say(f"{how} {kind} for {seconds:.1f} s")
            await (self._hit_postgres(how, seconds) if kind == "postgres" else self._hit_role(how, target, seconds))
        self._hit.remove(target)

    async def _hit_role(self, how, role, seconds):
        assert role.alive, role.log.read_text()
        if how == "freeze":
            with self._deployment.frozen(role):
                await asyncio.sleep(seconds)
        else:
            role.kill()
            await asyncio.sleep(seconds)
            role.start()
        await role.until_status(200)

    async def _hit_postgres(self, how, seconds):
        if how == "freeze":
            with self._postgres.frozen():
                await asyncio.sleep(seconds)
        else:
            await asyncio.to_thread(self._postgres.stop, immediate=True)
            await asyncio.sleep(seconds)
            await asyncio.to_thread(self._postgres.start)

    async def _hit_nats(self, how, node, seconds):
        with self._cluster.cut_off(node) if how == "cut" else contextlib.nullcontext():
            if how == "kill":
                node.kill()
            elif how == "freeze":
                node.process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(seconds + 8 if how == "cut" else seconds)  # a cut outlasts the others' elections
            if self._rejoin_empty:
                await asyncio.to_thread(self._cluster.replace, node)
            elif how == "kill":
                await asyncio.to_thread(node.start)
            elif how == "freeze":
                node.process.send_signal(signal.SIGCONT)
        await self._cluster.until_whole()
