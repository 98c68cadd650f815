"""Print the results of the run that examples/publish.py makes, as they come. Ctrl-C stops it.

The subscription has a name, so the next start goes on after the last result that this one printed.
"""

import asyncio
import contextlib

import jetfarm


async def main() -> None:
    async with jetfarm.connect() as farm:
        async for result in farm.results(run="capitals", name="printer"):
            print(f"{result.id}: {result.error or result.text.strip()}", flush=True)


with contextlib.suppress(KeyboardInterrupt):
    asyncio.run(main())
