import functools
import gzip
import http.server
import io
import os
import sys
import threading

import fsspec
import pytest

from jetfarm.errors import BadInput
from jetfarm.ingest.tables import limits
from jetfarm.ingest.tables.opening import open_table
from jetfarm.ingest.tables.rows import ReadOptions
from jetfarm.ingest.tables.urls import shown
from tests.ingest.tables.saved import column, converted, rows, save, texts


def part(cell):
    return f"id,text\n1,{cell}\n"


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "tsv", "parquet", "xlsx"])
def test_every_format_comes_through_gzip_and_standard_input(tmp_path, monkeypatch, kind):
    content = converted(save(tmp_path, "a.csv", part("é")), f"b.{kind}")
    for name in (f"b.{kind}.GZ", f"b.{kind}", "b.gz"):
        assert column(save(tmp_path, name, gzip.compress(content))) == ["é"]
    assert column(save(tmp_path, f"plain.{kind}.gz", content)) == ["é"]
    for piped in (content, gzip.compress(content)):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
        assert column("-") == ["é"]


def test_a_pipe_is_read_twice_and_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    reading, writing = os.pipe()
    os.write(writing, part("a").encode())
    os.close(writing)
    with open_table(f"/dev/fd/{reading}", ReadOptions()) as table:
        assert [row.cells["text"] for _ in range(2) for row in table.rows()] == ["a", "a"]
        assert (table.paths, list(tmp_path.iterdir())) == ([], [])
    os.close(reading)


def test_gzip_that_expands_too_far_is_refused_before_any_row(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "GZIP_FREE_BYTES", 1_000_000)
    path = save(tmp_path, "a.jsonl.gz", gzip.compress(b'{"text":"a"}\n' * 500_000))
    with pytest.raises(BadInput, match="limit of 200 times"), open_table(str(path), ReadOptions()):
        pass


def test_gzip_of_rows_that_share_a_long_prompt_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "GZIP_FREE_BYTES", 100_000)
    prompt = " ".join(map(str, range(1000)))
    content = "text\n" + "".join(f"{prompt}?{number}\n" for number in range(1000))
    assert len(rows(save(tmp_path, "a.csv.gz", gzip.compress(content.encode())))) == 1000


def test_a_folder_gives_its_parts_in_natural_order_and_skips_what_holds_no_rows(tmp_path):
    names = ["_first.csv", "day=2/part-00000", "day=10/a.tsv", "part-2.CSV", "Part-10.csv", "part-11.jetfarm.csv"]
    for name in names:
        save(tmp_path, name, part(name))
    litter = ["_SUCCESS", ".a.csv.crc", "~$a.xlsx", "README.md", "out.csv.jetfarm", "out.csv.jetfarm-x/a.csv", ".git/a"]
    for name in [*litter, "out.csv"]:
        save(tmp_path, name, part("litter"))
    save(tmp_path, "part-3.csv", "")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert column(tmp_path, exclude=[tmp_path / "out.csv"]) == names
    assert column(f"{tmp_path}/**/*.[ct]sv", exclude=[tmp_path / "out.csv"])[:2] == [names[0], names[2]]
    assert column(f"{tmp_path}/day=*") == names[1:3]


@pytest.mark.parametrize("out", ["jsonl", "csv", "parquet", "xlsx"])
@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "xlsx"])
def test_a_folder_named_for_a_value_gives_its_column_back(tmp_path, kind, out):
    content = converted(save(tmp_path, "a.csv", part("a")), f"b.{kind}")
    for folder in ("month=01/city=S%C3%A3o%2FP", "month=02/city=Rome/ID=9"):
        save(tmp_path, f"run=1/{folder}/part.{kind}", content)
    first = {"id": "1", "text": "a", "month": "01", "city": "São/P"}
    both = [first, first | {"month": "02", "city": "Rome"}]
    assert texts(save(tmp_path, f"out.{out}", converted(tmp_path / "run=1", f"out.{out}"))) == both
    assert texts(f"{tmp_path}/run=1/*1/*/*.{kind}") == [first]


def test_pandas_reads_the_output_of_a_table_that_it_partitioned(tmp_path):
    import pandas as pd

    frame = pd.DataFrame({"text": ["a", "b"], "year": pd.array([2024, None], "Int64")})
    frame.to_parquet(tmp_path / "in", partition_cols=["year"])
    years = pd.read_parquet(io.BytesIO(converted(tmp_path / "in", "out.parquet")))["year"]
    assert (years[0], pd.isna(years[1])) == ("2024", True)


def test_only_json_lines_may_be_empty(tmp_path):
    assert converted(save(tmp_path, "parts/a.jsonl", ""), "b.jsonl") == b""
    assert rows(save(tmp_path, "parts/b.jsonl.gz", gzip.compress(b"\n"))) == rows(tmp_path / "parts") == []
    assert rows(save(tmp_path, "a", ""), input_format="jsonl") == []
    for name in ("a", "a.json", "a.csv", "a.parquet"):
        with pytest.raises(BadInput, match="is empty"):
            rows(save(tmp_path, name, ""))


def test_a_row_knows_its_part(tmp_path):
    paths = [save(tmp_path, "a.jsonl", '{"text":"a"}'), save(tmp_path, "b.json", '[{"text":"b"}]')]
    with open_table(str(tmp_path), ReadOptions()) as table:
        assert [table.place(row) for row in table.rows()] == [f"{paths[0]}, line 1", f"{paths[1]}, row 1"]
        assert (table.paths, table.format) == (paths, "jsonl")


def test_parts_may_differ_in_their_columns(tmp_path):
    save(tmp_path, "a.csv", part("a"))
    save(tmp_path, "b.csv", "TEXT ;tag\nb;x\n")
    assert converted(tmp_path, "out.csv") == b"id,text,tag\n1,a,\n,b,x\n"


@pytest.mark.parametrize(("name", "cause"), [("b.dat", "format is unknown"), ("info.json", "several formats")])
def test_a_stray_file_in_a_folder_is_never_passed_over(tmp_path, name, cause):
    save(tmp_path, "a.csv", part("a"))
    save(tmp_path, name, '{"text":"b"}')
    with pytest.raises(BadInput, match=f"{cause}.*glob"):
        rows(tmp_path)


def test_a_name_that_exists_is_no_glob(tmp_path):
    save(tmp_path, "x[1]/a1.csv", part("other"))
    assert column(save(tmp_path, "x[1]/a[1].csv", part("a"))) == ["a"]
    assert column(f"{tmp_path}/x[1]/*.csv") == ["other", "a"]


def test_the_flag_outranks_the_name(tmp_path):
    assert column(save(tmp_path, "a.json", part("a")), input_format="CSV") == ["a"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", None, "No such file"),
        ("*.csv", None, "no file of rows"),
        ("a.csv.gz", gzip.compress(part("a").encode())[:-9], "cut short"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "Save it as .xlsx"),
        ("a.zip", b"PK\x03\x04", "Unpack"),
        ("a.csv", b"<!DOCTYPE html>", "web page"),
        ("a.bin", bytes(100), "--input-format"),
    ],
    ids=range(7),
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, cause):
    with pytest.raises(BadInput, match=cause):
        rows(tmp_path / name if content is None else save(tmp_path, name, content))


def test_a_file_url_is_a_local_file(tmp_path):
    path = save(tmp_path, "a b.csv", part("a"))
    for url in (path.as_uri(), tmp_path.as_uri(), f"file://{tmp_path}/*.csv"):
        with open_table(url, ReadOptions()) as table:
            assert table.paths == [path]


def test_a_url_names_a_file_a_folder_or_a_glob(tmp_path):
    root = f"memory://{tmp_path.name}"
    for name in ("p10.csv", "p9.csv", "sub/q[1].csv", "_SUCCESS", ".hidden/a.csv"):
        fsspec.filesystem("memory").pipe(f"{root}/{name}", gzip.compress(part(name).encode()))
    assert column(root) == ["p9.csv", "p10.csv", "sub/q[1].csv"]
    assert column(f"{root}/p*.csv") == ["p9.csv", "p10.csv"]
    assert column(f"{root}/sub/q[1].csv") == ["sub/q[1].csv"]
    with pytest.raises(BadInput, match="nothing is there"):
        rows(f"{root}/absent.csv")


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        self.server.requests.append(self.path)

    def do_GET(self):
        if self.path != "/short.csv":
            return super().do_GET()
        self.send_response(200)
        self.send_header("Content-Length", "1000")
        self.end_headers()
        return self.wfile.write(part("a").encode())


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.requests, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_web_file_is_fetched_once(tmp_path, server):
    save(tmp_path, "a.parquet", converted(save(tmp_path, "a.csv", part("a")), "a.parquet"))
    assert texts(f"http://ann:secret@{server.host}/a.parquet?token=secret") == [{"id": "1", "text": "a"}]
    assert server.requests == ["/a.parquet?token=secret"]


def test_a_web_index_is_a_folder(tmp_path, server):
    for name in ("10.csv", "9.csv", "README.md"):
        save(tmp_path, f"parts/{name}", part(name))
    assert column(f"http://{server.host}/parts/") == column(f"http://{server.host}/parts/*.csv") == ["9.csv", "10.csv"]


def test_a_download_that_fails_is_refused_with_no_credentials_shown(server):
    with pytest.raises(BadInput) as refusal:
        rows(f"http://ann:secret@{server.host}/absent.csv?token=secret")
    assert str(refusal.value).startswith(f"http://{server.host}/absent.csv cannot be read: nothing is there")
    with pytest.raises(BadInput, match="cannot be read"):
        rows(f"http://{server.host}/short.csv")


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("sftp://ann:se/cr@et@host:22/a.csv", "sftp://host:22/a.csv"),
        ("s3://key:se/cret@bucket/a?.csv", "s3://bucket/a?.csv"),
        ("s3://bucket/a.csv?versionId=secret", "s3://bucket/a.csv"),
        ("https://host:8443/a@main/b.csv?secret#secret", "https://host:8443/a@main/b.csv"),
        ("zip://a.csv::https://secret@host/b.zip?key=secret", "zip://a.csv::https://host/b.zip"),
    ],
)
def test_a_urls_name_has_no_secrets(url, name):
    assert shown(url) == name


def test_a_url_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(BadInput, match="`files` extra"):
        rows("memory://a.csv")
