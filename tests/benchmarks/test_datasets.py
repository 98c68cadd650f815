import gzip
import hashlib

import pytest

from benchmarks.datasets import Dataset
from jetfarm.errors import JetfarmError

CONTENT = b"text,label\r\nhello,greeting\r\n"


@pytest.fixture
def read(tmp_path):
    """Reads a data set whose sources are the named files under tmp_path."""

    def read(*sources):
        urls = tuple((tmp_path / source).as_uri() for source in sources)
        dataset = Dataset("set/rows.csv", hashlib.sha256(CONTENT).hexdigest(), urls)
        return dataset.text(tmp_path / "local", tmp_path / "cache").encode()

    return read


def test_a_local_copy_needs_no_download(read, tmp_path):
    (tmp_path / "local/set").mkdir(parents=True)
    (tmp_path / "local/set/rows.csv").write_bytes(CONTENT)
    assert read("missing") == CONTENT


def test_the_first_source_with_the_right_bytes_is_taken_and_cached(read, tmp_path):
    (tmp_path / "changed").write_bytes(CONTENT + b"more")
    (tmp_path / "right").write_bytes(CONTENT)
    assert read("missing", "changed", "right") == CONTENT
    assert read("missing") == CONTENT


def test_a_packed_source_is_unpacked_and_a_cut_one_passed_over(read, tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(CONTENT)[:-9])
    (tmp_path / "whole.gz").write_bytes(gzip.compress(CONTENT))
    assert read("cut.gz", "whole.gz") == CONTENT


def test_other_bytes_are_refused_wherever_they_lie(read, tmp_path):
    (tmp_path / "cache/set").mkdir(parents=True)
    for path in ("cache/set/rows.csv", "changed"):
        (tmp_path / path).write_bytes(CONTENT[:-1])
    with pytest.raises(JetfarmError, match="SHA-256"):
        read("changed")
