"""What `submit`, `results` and `cancel` do."""

import asyncio
import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.cli.farms import farm_for, require_standing
from jetfarm.cli.place import Place
from jetfarm.cli.waiting import Waiting
from jetfarm.errors import BadInput, JetfarmError
from jetfarm.ingest.job import Job, JobFailed
from jetfarm.protocol.jobs import checked_body, identify
from jetfarm.tasks import Tasks

QUERY_OUTAGE_S = 10.0


def _say(text: str) -> None:
    print(text, file=sys.stderr)


async def submit(
    place: Place, tenant: str, flags: EngineFlags, model: str, arguments: Mapping[str, Any], *, detach: bool
) -> None:
    if detach:
        require_standing(place)
    # Before a private farm spends its time loading the model.
    identify({"run": arguments["run"], "id": "-" if arguments["id"] is None else arguments["id"]})
    checked_body(model, "chat", {"messages": arguments["messages"], "seed": arguments["seed"]})
    finding = farm_for(place, tenant, [model], flags, local_only=arguments["local_only"], one_job=True)
    async with finding as farm, Tasks() as tasks:
        waiting = Waiting(farm, [model], _say)
        await waiting.ask()
        tasks.spawn(waiting.keep_asking())
        job = await farm.submit(model=model, stream=not detach, **arguments)
        if detach:
            print(job.id)
        else:
            await _print_stream(job)


async def _print_stream(job: Job) -> None:
    try:
        async for chunk in job.stream():
            print(chunk.text, end="", flush=True)
    except JobFailed:
        raise
    except BaseException:  # Ctrl-C or a closed pipe: nobody is reading, so the job should stop costing
        with contextlib.suppress(JetfarmError, TimeoutError):
            async with asyncio.timeout(2):
                await job.cancel()
        raise
    print()
    if (await job.result()).status == "cancelled":
        raise JetfarmError(f"The job {job.id!r} was cancelled.")


async def results(place: Place, tenant: str, job_id: str | None, run: str | None, *, follow: bool) -> None:
    async with place.farm(tenant) if follow else place.farm(tenant, QUERY_OUTAGE_S) as farm:
        if job_id is None:
            async for each in farm.results(run, follow=follow):
                print(each.to_json(), flush=follow)
            return
        job = farm.job(job_id, run=run or "")
        result = await job.peek()
        if result is None and run is None:  # the user may not know its run
            async with contextlib.aclosing(farm.results(follow=follow)) as everything:
                result = await anext((each async for each in everything if each.id == job_id), None)
        elif result is None and follow:
            try:
                result = await job.result()
            except JobFailed as failed:
                result = failed.result
        if result is None:
            raise JetfarmError(
                f"The job {job_id!r} has no result: it is unfinished or unknown. --follow waits for one."
            )
        print(result.to_json())


async def cancel(place: Place, tenant: str, job_id: str | None, run: str | None) -> None:
    if job_id is None and not run:
        raise BadInput("Name a job's id, or pass --run NAME.")
    async with place.farm(tenant, QUERY_OUTAGE_S) as farm:
        await farm.cancel(job_id, run=run)
    named = [f"the {what} {name!r}" for what, name in (("job", job_id), ("run", run)) if name]
    _say(f"Asked to cancel {' of '.join(named)}.")
