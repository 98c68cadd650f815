"""One run of jobs under faults, on a three-node cluster and Postgres, with two of every role."""

import asyncio
import dataclasses
import json
import random
import time

import msgpack

from benchmarks.chaos import check
from benchmarks.chaos.faults import Faults
from benchmarks.chaos.load import RUN, Load, real_job, scripted_job
from jetfarm.broker import jetstream
from jetfarm.protocol.subjects import job_key
from tests.cluster import Cluster
from tests.deployment import Deployment
from tests.postgres import Postgres
from tests.rig import MODEL

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STALL_S = 60  # with no new result for this long after the last fault, the rest count as lost


@dataclasses.dataclass
class Outcome:
    accepted: int
    streamed: int
    faults: dict
    violations: dict
    seconds: float


async def storm(folder, seed, jobs, faults, *, real=False, rejoin="auto", gap_s=2.0, say=lambda _: None):
    began_s = time.monotonic()
    model, flags = (REAL_MODEL, ["--threads=1"]) if real else (MODEL, None)
    with Postgres() as postgres:
        db_url = postgres.new_database()
        async with Cluster(folder) as cluster, Deployment(folder, cluster.url, db_url, model, flags) as deployment:
            await deployment.start(workers=2, streams={"replicas": 3})
            await deployment.add("dispatcher", "ledger")
            load = Load(await deployment.client(), model, jobs, real_job if real else scripted_job)
            load.allowed = 0

            def note(text):
                counts = f"{len(load.accepted):,} accepted, {len(load.ended):,} ended"
                say(f"{time.monotonic() - began_s:6.1f} s  {counts}: {text}")

            # The rule that docs/promises.md gives to operators of such a cluster.
            rejoin_empty = rejoin == "empty" or (rejoin == "auto" and deployment.operator.old_cluster)
            say(f"A NATS node rejoins {'with an empty store' if rejoin_empty else 'with its data'}.")
            trouble = Faults(random.Random(seed), deployment, cluster, postgres, note, rejoin_empty)
            async with asyncio.TaskGroup() as tasks:
                loading = tasks.create_task(load.run())
                await trouble.run(faults, load, gap_s)
                finished = await _finish(loading, load)
            note("checking")
            await deployment.bills()
            results = await check.stored_results(cluster.url)
            violations = check.violations(load.accepted, load.chunks, results, check.stored_bills(db_url))
            if not finished:
                violations["unseen by the producer"] = sorted(set(map(str, range(jobs))) - load.ended)
            if violations:
                await _keep_evidence(folder, cluster, deployment.operator, load, results, violations)
            else:
                await deployment.command("audit")
    return Outcome(len(load.accepted), len(load.chunks), dict(trouble.counts), violations, time.monotonic() - began_s)


async def _keep_evidence(folder, cluster, operator, load, results, violations):
    """For some of the jobs: what the reader saw, the log and the results. And each replica's own state."""
    evidence = {
        node.folder.name: {name: s["state"] for name, s in cluster.streams(node).items()} for node in cluster.nodes
    }
    for job_id in (job_id for ids in violations.values() for job_id in ids[:10]):
        subject, seq, records = operator.names.log("default", job_key("default", RUN, job_id)), 0, []
        while message := await jetstream.next_message(operator, operator.names.tokens_stream, seq + 1, subject):
            records.append([seq := message.seq, message.stored_ns, msgpack.unpackb(message.data)])
        own = [result for result in results if result["id"] == job_id]
        evidence[job_id] = {"read": load.chunks.get(job_id), "log": records, "results": own}
    (folder / "evidence.json").write_text(json.dumps(evidence))


async def _finish(loading, load):
    while True:
        ended = len(load.ended)
        if (await asyncio.wait([loading], timeout=STALL_S))[0]:
            return True
        if len(load.ended) == ended:
            loading.cancel()
            return False
