"""What `submit`, `results` and `cancel` do."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from jetfarm.cli.farms import farm_for, is_standing
from jetfarm.cli.options import EngineFlags
from jetfarm.cli.place import Place
from jetfarm.cli.waiting import Waiting
from jetfarm.errors import BadInput, JetfarmError
from jetfarm.ingest.job import Job, JobFailed
from jetfarm.tasks import Tasks

QUERY_OUTAGE_S = 10.0


def _say(text: str) -> None:
    print(text, file=sys.stderr)


async def submit(
    place: Place, tenant: str, flags: EngineFlags, model: str, arguments: Mapping[str, Any], *, detach: bool
) -> None:
    if detach and not is_standing(place):
        raise BadInput("--detach needs a farm that keeps running. Start one with `jetfarm up`, or pass --nats URL.")
    async with farm_for(place, tenant, [model], flags) as farm:
        job = await farm.submit(model=model, stream=not detach, **arguments)
        waiting = Waiting(farm, [model], _say)
        if detach:
            print(job.id)
            await waiting.ask()
            return
        async with Tasks() as tasks:
            tasks.spawn(waiting.keep_asking())
            await _print_stream(job)


async def _print_stream(job: Job) -> None:
    try:
        async for chunk in job.stream():
            print(chunk.text, end="", flush=True)
    except JobFailed:
        raise
    except BaseException:  # Ctrl-C or a closed pipe: nobody is reading, so the job should stop costing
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


async def cancel(place: Place, tenant: str, job_id: str | None, run: str) -> None:
    if job_id is None and not run:
        raise BadInput("Name a job's id, or pass --run NAME.")
    async with place.farm(tenant, QUERY_OUTAGE_S) as farm:
        await farm.cancel(job_id, run=run)
    what = f"the run {run!r}" if job_id is None else f"the job {job_id!r}"
    _say(f"Asked to cancel {what}{f' of the run {run!r}' if job_id and run else '' if run else ' (of no run)'}.")
