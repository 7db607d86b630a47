import numpy as np
import pytest

import pgmjax as pj
from tests.io.samples import GARDEN, PESTS, RAIN, YIELD, changed, write

YIELD_ROWS = GARDEN[GARDEN.index("  (NA, FALSE)") : GARDEN.rindex("}")]
CHILD_SLOWEST = "table 0.9 0.8 0.6 0.4 0.3 0.05 0.1 0.2 0.4 0.6 0.7 0.95;\n"
CHILD_FASTEST = "table 0.9 0.1 0.8 0.2 0.6 0.4 0.4 0.6 0.3 0.7 0.05 0.95;\n"

SPELLINGS = {
    "as it is": GARDEN,
    "one line": GARDEN.replace("\n", " "),
    "a word a line": GARDEN.replace(" ", "\n"),
    "no commas or bars": GARDEN.replace(",", " ").replace("|", " "),
    "tight": GARDEN.replace(", ", ",").replace(" (", "(").replace(" {", "{").replace(" [ ", "["),
    "CRLF and a byte-order mark": "\ufeff" + GARDEN.replace("\n", "\r\n"),
    "CR": GARDEN.replace("\n", " // note\r"),
    "quotes": GARDEN.replace("rain", '"rain"').replace("NA", '"NA"'),
    "comments": GARDEN.replace(";", '; // (NA, TRUE) 1, 0; } "').replace("0.4,", "0.4, /* 0.1;\n} */"),
    "text between blocks": GARDEN.replace("}\nvar", "}\nThe variable below is part of the network.\nvar"),
    "properties": GARDEN.replace("{\n", '{\nproperty "a; b } //" ;\nproperty at = (1, 2);\n'),
    "open properties": GARDEN.replace("{\n", "{\n  property see = http://example.org/garden;\n"),
    "a table": changed(GARDEN, YIELD_ROWS, CHILD_SLOWEST),
    "a default": changed(GARDEN, "(None, FALSE)", "default"),
    "a default for a root": changed(GARDEN, "table", "default"),
    "exponents": changed(GARDEN, "0.25, 0.75", "+2.5E-1, .75"),
    "no network block": changed(GARDEN, "network garden {\n}", ""),
    "variables last": GARDEN[GARDEN.index("prob") :] + GARDEN[: GARDEN.index("prob")],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_network(tmp_path, spelling):
    model = pj.load(write(tmp_path, "garden.bif", SPELLINGS[spelling]))
    assert isinstance(model, pj.BayesianNetwork)
    assert list(model.states.items()) == [
        ("rain", ("TRUE", "FALSE")),
        ("pests", ("None", "NA", ">=5")),
        ("yield", ("1", "0")),
    ]
    assert list(model.cpd("yield").scope) == ["pests", "rain", "yield"]
    for name, table in {"rain": RAIN, "pests": PESTS, "yield": YIELD}.items():
        np.testing.assert_array_equal(model.cpd(name).values, table)


def test_quoted_names_may_hold_any_punctuation(tmp_path):
    state, name = "(-inf, 5.5]; {é} // |", "pest count (a|b)"
    text = GARDEN.replace(">=5", f'"{state}"').replace("pests", f'"{name}"')
    model = pj.load(write(tmp_path, "garden.bif", text))
    assert model.states[name] == ("None", "NA", state)
    np.testing.assert_array_equal(model.cpd("yield").values, YIELD)


def test_keywords_may_be_names(tmp_path):
    text = GARDEN.replace("rain", "variable").replace("pests", "network").replace("NA", "property")
    model = pj.load(write(tmp_path, "garden.bif", text.replace("None", "table")))
    assert model.states["network"] == ("table", "property", ">=5")
    np.testing.assert_array_equal(model.cpd("yield").values, YIELD)


def test_rounded_rows_are_normalised(tmp_path):
    model = pj.load(write(tmp_path, "garden.bif", changed(GARDEN, "0.2, 0.3, 0.5", "0.333, 0.333, 0.333")))
    np.testing.assert_allclose(model.cpd("pests").values[1], 1 / 3, rtol=1e-15)


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ("[ 3 ]", "[ 4 ]", 7, "pests declares 4 states, but lists 3"),
        ("[ 3 ]", "[ 999999999999 ]", 7, "declares 999,999,999,999 states"),
        ("[ 3 ] { None, NA, >=5 }", "[ 0 ] { }", 7, "at least one state"),
        ("NA, >=5 }", "NA, NA }", 7, "the state 'NA' twice"),
        ("discrete [ 3 ]", "continuous", 7, "expected 'type discrete .* found 'type continuous"),
        ("  type discrete [ 2 ] { 1, 0 };", "", 9, "yield needs exactly one line like 'type"),
        ("variable yield", "variable rain", 9, "already has a variable block, on line 3"),
        ("variable yield", "varaible yield", 9, "expected 'variable NAME {'.* found 'varaible yield {'"),
        ("variable yield", "network second { } variable yield", 9, "already has a network block"),
        ("( rain )", "( )", 12, "must name its variable"),
        ("( rain )", "( pests )", 15, "already has a probability block, on line 12"),
        ("pests | rain", "pests | rian", 15, "'rian' has no variable block. Did you mean 'rain'"),
        ("pests, rain", "pests, pests", 19, "names pests twice"),
        ("probability ( rain ) {\n  table 0.25, 0.75;\n}", "", 3, "rain has no 'probability"),
        ("( rain ) {\n  table 0.25, 0.75;", "( rain | yield ) {\n  default 0.25, 0.75;", 12, "cycle"),
        ("table 0.25, 0.75;", "", 12, "no probabilities"),
        ("0.25, 0.75", "0.25", 13, "needs 2 numbers, not 1"),
        ("0.25, 0.75", "0.25, 0.75, 0", 13, "needs 2 numbers, not 3"),
        ("0.25, 0.75", "0,25 0,75", 13, "needs 2 numbers, not 4"),
        ("0.25, 0.75", "0.25,\n 0.7S", 14, "expected a number, but found '0.7S'"),
        ("0.25, 0.75", "0.25, 0.25", 13, "rain, the probabilities sum to 0.5, not 1"),
        ("0.25, 0.75", "1e308, 1e308", 13, "sum to inf"),
        ("0.75;", "0.75; table 0.5, 0.5;", 13, "a second 'table'"),
        ("0.75;", "0.75", 13, "';' is missing"),
        ("0.3, 0.5;", "0.3, 0.5", 17, "';' is missing"),
        ("0.95;", "0.95", 25, "';' is missing"),
        ("0.0;", "0.0", 16, "';' is missing"),
        ("0.0;", "1e-400;", 16, "'1e-400' is beyond the range of float64"),
        ("0.6, 0.4", "1.4, -0.4", 24, "'-0.4' is negative"),
        ("0.6, 0.4", "nan, 0.4", 24, "found 'nan'"),
        ("0.6, 0.4", "", 24, "needs 2 numbers, not 0"),
        ("0.6, 0.4", "0.6, 0.3", 24, "given pests=NA, rain=TRUE sum to 0.9, not 1"),
        ("(NA, TRUE) 0.6, 0.4", "default 0.6, 0.6", 24, "given pests=NA, rain=TRUE sum to 1.2"),
        (
            "(NA, TRUE)",
            "(NA, TREU)",
            24,
            r"'TREU' is not a state of rain \(TRUE, FALSE\). Did you mean 'TRUE'",
        ),
        ("(NA, TRUE)", "(1, 0)", 24, "'1' is not a state of pests"),
        ("(NA, TRUE)", "(NA)", 24, r"a state for each parent \(pests, rain\)"),
        ("(NA, TRUE)", "(NA, FALSE)", 24, "is on line 20 too"),
        ("(NA, TRUE) 0.6, 0.4;", "", 19, r"no row for \(pests=NA, rain=TRUE\)"),
        ("(NA, TRUE) 0.6, 0.4;", CHILD_SLOWEST, 20, "both rows and a 'table'"),
        ("(NA, TRUE)", "property function max; (NA, TRUE)", 24, "yield, .* noisy-MAX"),
        ("(NA, TRUE)", "/* (NA, TRUE)", 24, "never closed"),
        (YIELD_ROWS, CHILD_FASTEST, 20, "in a BIF 'table' it varies slowest"),
        ("0.95;\n}", "0.95;", 25, "block of line 19, but found the end of the file"),
        ("0.95;\n}", "0.95;\n}\n}", 27, "closes nothing"),
        (GARDEN, "", 1, "not a BIF network"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, old, new, line, cause):
    with pytest.raises(pj.FormatError, match=rf"garden\.bif, line {line}: .*{cause}"):
        pj.load(write(tmp_path, "garden.bif", changed(GARDEN, old, new)))


def test_comments_do_not_shift_line_numbers(tmp_path):
    text = "/* one\r\ntwo */ // three\r\n" + changed(GARDEN, "0.6, 0.4", "0.6, x").replace("\n", "\r\n")
    with pytest.raises(pj.FormatError, match="line 26: "):
        pj.load(write(tmp_path, "garden.bif", text))


@pytest.mark.parametrize(
    ("count", "states", "cause"), [(40, "a b", "67,108,864 entries"), (70, "a", "48 variables")]
)
def test_a_default_cannot_ask_for_a_huge_table(tmp_path, count, states, cause):
    names, size = [f"v{i}" for i in range(count)], len(states.split())
    text = "".join(f"variable {name} {{ type discrete [{size}] {{ {states} }}; }}\n" for name in names)
    text += f"probability ( {' '.join(names)} ) {{ default 1 0; }}"
    with pytest.raises(pj.FormatError, match=f"line {count + 1}: .*limit of {cause}"):
        pj.load(write(tmp_path, "huge.bif", text))
