"""Stream one answer, then publish a run. Start a farm first:

jetfarm up --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import asyncio

import jetfarm

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTRIES = ["France", "Japan", "Kenya", "Peru", "Norway"]


async def main() -> None:
    async with jetfarm.connect() as farm:
        messages = [{"role": "user", "content": "Write one sentence about queues."}]
        job = await farm.submit(model=MODEL, messages=messages, max_tokens=64, priority="interactive", stream=True)
        async for chunk in job.stream():
            print(chunk.text, end="", flush=True)
        print(f"\n{(await job.result()).usage}")

        # With ids, running this again computes and bills none of these a second time.
        rows = ({"id": country, "prompt": f"The capital of {country} is"} for country in COUNTRIES)
        jobs = await farm.submit_many(rows, model=MODEL, run="capitals", max_tokens=8, temperature=0, stop=[".", ","])
        print(f"Published {len(jobs)} jobs. examples/subscribe.py reads their results.")


asyncio.run(main())
