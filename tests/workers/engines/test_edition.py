import shutil

from jetfarm.cli import recipes
from jetfarm.cli.engine_flags import EngineFlags
from jetfarm.config import Config
from jetfarm.workers.engines import edition


def edition_of(folder, **flags):
    return recipes.local(Config(), str(folder), EngineFlags(**flags)).edition()


def test_an_edition_follows_the_weights_and_their_rounding_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.setattr(edition, "WHOLE_BYTES", 100)
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text("{}")
    (model / "model.safetensors").write_bytes(bytes(100_000))
    first = edition_of(model)
    (model / "README.md").write_text("A model.")
    assert first == edition_of(shutil.copytree(model, tmp_path / "copy"), device="cpu", speculation="off")

    others = [edition_of(model, quantize="int8"), edition_of(model, dtype="bfloat16")]
    (model / "model.safetensors").write_bytes(bytes(50_000) + b"\1" + bytes(49_999))
    others.append(edition_of(model))
    (model / "config.json").write_text("[]")
    assert len({first, *others, edition_of(model)}) == 5
