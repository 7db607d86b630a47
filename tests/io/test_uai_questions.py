import pytest

import pgmjax as pj
from tests.io.samples import write


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0", {}),
        ("1\n0\n", {}),
        ("1 6 0", {6: 0}),
        ("1\n1 0\n", {1: 0}),
        ("1\n1 6 0\n", {6: 0}),
        ("2 5 1 3 0", {5: 1, 3: 0}),
        ("1\r\n2\r\n5 1 # seen\r\n3 0\r\n", {5: 1, 3: 0}),
        ("2 5 1 5 1", {5: 1}),
    ],
)
def test_evidence_in_both_layouts(tmp_path, text, expected):
    evidence = pj.io.read_uai_evidence(write(tmp_path, "a.evid", text))
    assert evidence == expected
    assert all(type(number) is int for pair in evidence.items() for number in pair)


def test_pairs_after_a_count_of_zero_are_left_out_aloud(tmp_path):
    with pytest.warns(UserWarning, match="line 2: the file declares no evidence"):
        assert pj.io.read_uai_evidence(write(tmp_path, "a.evid", "0\n4 1\n")) == {}


def test_a_query_keeps_its_order(tmp_path):
    assert pj.io.read_uai_query(write(tmp_path, "a.query", "3 7 0\n4\n")) == [7, 0, 4]


@pytest.mark.parametrize(
    ("reader", "text", "cause"),
    [
        ("evidence", "", "line 1: .* 0 for none"),
        ("evidence", "2 5 1", "4 numbers must follow, not 2"),
        ("evidence", "1 5 1 3 0", "2 numbers must follow, not 4"),
        ("evidence", "1\n2 5 1", "line 2: .*4 numbers must follow, not 2"),
        ("evidence", "2\n1 5 1\n1 5 0", "2 samples"),
        ("evidence", "2\n5 1\n5 0", "line 3: variable 5 is observed as both 1 and 0"),
        ("evidence", "1 5 0.5", "not a whole number"),
        ("evidence", "1 5 -1", "negative"),
        ("query", "3 1 2", "3 numbers must follow, not 2"),
        ("query", "2 1\n1", "line 2: variable 1 is named twice"),
        ("query", "1 rain", "found 'rain'"),
    ],
)
def test_a_fault_is_named(tmp_path, reader, text, cause):
    with pytest.raises(pj.FormatError, match=cause):
        getattr(pj.io, f"read_uai_{reader}")(write(tmp_path, "a.txt", text))
