import contextlib

import msgspec

from jetfarm.workers.engines.interface import EngineOptions
from jetfarm.workers.engines.torch.engine import TorchEngine
from tests.rig import MODEL
from tests.workers.engines.tiny import save_tiny_model


async def test_a_streamed_job_gets_an_echo_that_no_message_could_hold(rig, tmp_path):
    farm = await rig.start(workers=0)
    model, prompt = save_tiny_model(tmp_path / "model", max_position_embeddings=2048), [5, 6, 7, 8] * 512
    with contextlib.closing(TorchEngine(EngineOptions(model, "float32", "cpu"))) as engine:
        await rig.add_worker(MODEL, engine)
        job = await farm.submit(model=MODEL, prompt=prompt, echo=True, logprobs=20, max_tokens=0, stream=True)
        [chunk] = [chunk async for chunk in job.stream()]
        await rig.kill(engine.worker)
    assert [entry.token_id for entry in chunk.echo.logprobs] == prompt
    assert len(msgspec.msgpack.encode(chunk)) > rig.operator.client.max_payload
