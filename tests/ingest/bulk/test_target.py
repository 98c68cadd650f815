import sqlite3

import pytest

from jetfarm.errors import BadInput, JetfarmError
from jetfarm.ingest.bulk.journal import open_journal
from jetfarm.ingest.bulk.target import Target, journal_path


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.csv"


def write(output, text, origin="run in.csv", overwrite=False, meanwhile=lambda: None):
    with open_journal(journal_path(output)) as journal:
        target = Target(output, journal, origin, overwrite=overwrite)
        with target.writing() as file:
            file.write(text.encode())
            meanwhile()


def test_another_file_is_replaced_only_when_asked(output):
    output.write_text("precious")
    with pytest.raises(BadInput, match=r"not this run's output.*--overwrite"):
        write(output, "new")
    assert (output.read_text(), list(output.parent.iterdir())) == ("precious", [output])
    write(output, "new", overwrite=True)
    assert output.read_text() == "new"


def test_its_own_output_is_replaced_until_someone_edits_it(output):
    output.touch(0o600)
    write(output, "first")
    write(output, "again")
    assert (output.read_text(), output.stat().st_mode & 0o777) == ("again", 0o600)
    with pytest.raises(BadInput, match="another command or input"):
        write(output, "other", "run other.csv")
    output.write_text("Again")
    with pytest.raises(BadInput, match="has been changed"):
        write(output, "third")


def test_a_file_that_appears_during_the_run_is_kept(output):
    with pytest.raises(BadInput, match="during the run"):
        write(output, "ours", meanwhile=lambda: output.write_text("theirs"))
    assert output.read_text() == "theirs"


def test_a_full_disk_leaves_the_earlier_output_and_no_partial_one(output):
    def fill():
        raise OSError(28, "No space left on device")

    write(output, "first")
    with pytest.raises(JetfarmError, match="No space left"):
        write(output, "second", meanwhile=fill)
    assert output.read_text() == "first"
    assert sorted(output.parent.iterdir()) == [output, journal_path(output)]


@pytest.mark.parametrize(
    ("script", "cause"),
    [(None, "is damaged"), ("PRAGMA application_id = 0", "is none"), ("PRAGMA user_version = 99", "Upgrade")],
)
def test_a_journal_that_cannot_be_read_is_refused_and_kept(output, script, cause):
    write(output, "first")
    journal = journal_path(output)
    if script:
        db = sqlite3.connect(journal)
        db.executescript(script)
        db.close()
    else:
        journal.write_bytes(b"?" * 4096)
    before = journal.read_bytes()
    with pytest.raises(BadInput, match=cause):
        write(output, "second")
    assert journal.read_bytes() == before
