import gzip

import pytest

import pgmjax as pj
from pgmjax.io import limits
from tests.io.samples import FIELD, GARDEN, write

ZIPPED = gzip.compress(GARDEN.encode())


@pytest.mark.parametrize(
    ("name", "content", "count"),
    [("a.BIF", GARDEN, 3), ("a.uai.Bif.GZ", ZIPPED, 3), ("a.Uai.gz", gzip.compress(FIELD.encode()), 4)],
    # Gzip writes the time, so ids made from its bytes would differ between parallel workers.
    ids=range(3),
)
def test_the_extension_picks_the_format(tmp_path, name, content, count):
    path = write(tmp_path, name, content)
    assert len(pj.load(path).variables) == len(pj.load(str(path)).variables) == count


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.neta", GARDEN, r"extension .*\(\.bif, \.uai, "),
        ("a.gz", ZIPPED, "extension"),
        ("a.bif.gz", GARDEN, "not a complete gzip file"),
        ("a.bif.gz", ZIPPED[:-20], "not a complete gzip file"),
        ("a.bif.gz", ZIPPED[:20] + bytes(20) + ZIPPED[40:], "not a complete gzip file"),
        ("a.bif", GARDEN.replace("pests", "pésts").encode("latin-1"), "line 6: the byte 0xe9 is not UTF-8"),
        ("a.bif", GARDEN.encode("utf-16"), "line 1: .*Save the file as UTF-8"),
        ("a.bif", FIELD, "not a BIF network"),
        ("a.uai", GARDEN, "must start with MARKOV or BAYES"),
    ],
    ids=range(9),
)
def test_a_file_of_the_wrong_kind_is_named(tmp_path, name, content, cause):
    with pytest.raises(pj.FormatError, match=f"{name}.*{cause}"):
        pj.load(write(tmp_path, name, content))


def test_a_missing_file_and_a_folder_are_our_errors(tmp_path):
    (tmp_path / "folder.bif").mkdir()
    for name in ("missing.bif", "missing.uai.gz", "folder.bif"):
        with pytest.raises(pj.Error, match=f"cannot read .*{name}"):
            pj.load(tmp_path / name)


@pytest.mark.parametrize("extension", ["uai", "bif", "xmlbif", "net", "xdsl"])
def test_unzipping_stops_at_the_limit(tmp_path, monkeypatch, extension):
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    # The damaged end would be the complaint if the reader went that far.
    bomb = gzip.compress(b" " * 2**22)[:-8]
    with pytest.raises(pj.FormatError, match="limit of 1,000 bytes"):
        pj.load(write(tmp_path, f"bomb.{extension}.gz", bomb))
