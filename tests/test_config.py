import pytest

from jetfarm.config import load_config
from jetfarm.errors import BadInput
from jetfarm.protocol.money import Price


def load(tmp_path, text):
    (tmp_path / "farm.toml").write_text(text)
    return load_config(tmp_path / "farm.toml")


def test_prices_are_exact_whether_typed_as_numbers_or_text(tmp_path):
    config = load(tmp_path, '[models."a/b"]\ninput_price = 0.1\noutput_price = "0.000000003"\n')
    assert (config.price("a/b"), config.price("other")) == (Price(10**8, 10**8, 3), Price())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[worker]\nslots = 0", "worker.slots"),
        ("[workers]", "workers"),
        ("[models.m]\ninput_price = -1", "input_price"),
        ("[models.m]\noutput_price = 1e-10", "nine decimals"),
        ('prefix = "a.b"', "prefix"),
        ("\n\nprefix = ", "line 3|end of document"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, text, cause):
    with pytest.raises(BadInput, match=f"farm.toml: .*({cause})"):
        load(tmp_path, text)
