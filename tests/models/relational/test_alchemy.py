"""Reading Alchemy's `.mln` and `.db` files."""

import gzip
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

import pgmjax as pj

MLN = """\
// A comment, /* with what looks like another
Smokes(person)
Friends( person , person )   /* and one
   over two lines */
Age(person, band!)
Rain()
band = {1, ..., 3}
person = {Ann,
          "Bob // the builder"}
1.5   Smokes(x) ^ Friends(x, y) ^ x != y =>
      Smokes(y)
-2e-1 *Smokes(x) v Age(x, +b)
.5(EXIST y Friends(x, y))
      ^ !Rain()
Smokes(v) v Rain()
Smokes(x)
forall x !Friends(x, x).
"""
DB = """\
person = {Cy}
Smokes(Ann)  // she does
! Smokes( "Bob // the builder" )
?Friends(Ann, Cy)
Age(Ann, 2)
Rain()
Smokes(Ann)
"""


@pytest.fixture
def read(tmp_path):
    def read(text, extension):
        (path := tmp_path / f"file.{extension}").write_text(text, "utf-8")
        return pj.load(path) if extension == "mln" else pj.io.read_database(path)

    return read


def test_every_kind_of_statement(read):
    mln, database = read(MLN, "mln"), read(DB, "db")
    assert mln.predicates == ("Smokes(person)", "Friends(person, person)", "Age(person, band!)", "Rain()")
    assert mln.objects == {"band": ("1", "2", "3"), "person": ("Ann", "Bob // the builder")}
    assert list(zip(mln.weights, mln.formulas)) == [
        (1.5, "Smokes(x) ^ Friends(x, y) ^ x != y => Smokes(y)"),
        (-0.2, "Smokes(x) v Age(x, +b)"),
        (-0.2, "!Smokes(x) v Age(x, +b)"),
        (0.5, "(EXIST y Friends(x, y)) ^ !Rain()"),
        (0, "Smokes(v) v Rain()"),
        (0, "Smokes(x)"),
    ]
    assert mln.hard == ("forall x !Friends(x, x)",)
    assert list(database.values()) == [True, False, None, True, True]
    assert database['Smokes("Bob // the builder")'] is False and 3 not in database
    network = mln.ground(database, closed="Friends")
    assert network.variables[:2] == ["Smokes(Cy)", "Friends(Ann,Cy)"]
    assert network.query("Age(Ann,1)")[True] == 0


def test_windows_text_and_gzip(read, tmp_path):
    (path := tmp_path / "file.MLN.gz").write_bytes(
        gzip.compress(MLN.replace("\n", "\r\n").encode("utf-8-sig"))
    )
    assert pj.load(path).formulas == read(MLN, "mln").formulas


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("1 P(x).", "not both"),
        ("1e999 P(x)", "too large"),
        ("1,5 P(x)", "decimal point"),
        ('#include "functions.cpp"', "#include are not supported"),
        ("c motherOf(c!)", "takes no !"),
        ("1 P(motherOf(x))", "motherOf is not a declared function"),
        ("1 P(x) ^ x < y", "arithmetic and order"),
        ("1 P(x + 1)", "arithmetic and order"),
        ("1 P(x-1)", "arithmetic"),
        ("1 R(x, y!)", "only in a predicate's declaration"),
        ("R(c, d!)", "declared already"),
        ("1 P(x) & P(y)", "the connectives are"),
        ("1 P(x) -> P(y)", "the connectives are"),
        ("1 P(x) vP(y)", "cannot read the formula from 'vP"),
        ("1 P(x) => P(y) => P(z)", "add parentheses"),
        ("1 p(x)", "Did you mean 'P'"),
        ("1 R(x)", "takes 2 arguments"),
        ("1 R(x, x)", "of two classes"),
        ("1 R(x, y) ^ x = y", "of two classes"),
        ("1 x = y", "a variable that a predicate also has"),
        ("1 EXIST y P(x)", "never used"),
        ("1 EXIST y P(+y)", "y is quantified"),
        ("1 EXIST A P(A)", "needs variables"),
        ("1 P(+A)", "is a constant"),
        ("1 (P(x) v P(y)", "never closed"),
        ("/* P(x)", "never closed"),
        ("big cat = {A}", "objects are listed as"),
        ("c = {A B}", "between commas"),
        ("c = {3, ..., 1}", "backwards"),
        ("c = {1, ..., 99999999999}", "ranges may hold"),
        ("1 " + "!" * 5000 + "P(x)", "nested 64 deep"),
        ("1 " + "(" * 50_000 + "P(x)" + ")" * 50_000, "10,000 characters"),
        ("1 " + " v ".join(["*P(x)"] * 11), "10 stars"),
        ("1 " + " v ".join(f"P(x{at})" for at in range(33)), "32 variables"),
        (f"Wide({','.join('c' * 17)})", "the limit is 16"),
    ],
    ids=lambda value: value[:25],
)
def test_a_model_is_refused_with_its_line(read, statement, message):
    with pytest.raises(pj.FormatError, match=f"file.mln, line 5: .*{re.escape(message)}"):
        read(f"P(c) /* two\nlines */\nR(c, d)\n\n{statement}\n1 P(x)\n", "mln")


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("!P(A)", "an earlier line says otherwise of P(A)"),
        ("0.7 P(B)", "soft evidence"),
        ("Ann = motherOf(f(Bob))", "expected one ground atom"),
        ("P(A) v P(B)", "one ground atom"),
        ("P(" + "1," * 200 + ")", "one ground atom"),
        ("---", "one database"),
    ],
    ids=lambda value: value[:25],
)
def test_a_database_is_refused_with_its_line(read, statement, message):
    with pytest.raises(pj.FormatError, match=f"file.db, line 2: .*{re.escape(message)}"):
        read(f"P(A)\n{statement}\nP(C)\n", "db")


@pytest.mark.parametrize(("text", "extension"), [(MLN, "mln"), (DB, "db")], ids=["mln", "db"])
@pytest.mark.slow
def test_a_mutated_file_is_read_or_refused(read, text, extension):
    rng, tokens, outcomes = np.random.default_rng(0), re.findall(r"\w+|<?=>|.", text, re.DOTALL), set()
    strangers = [*"()!*+=,.{}\"^?#\0\n-'é²", "<=>", "/*", "*/", " EXIST ", " v ", "1e400", "...", "9" * 30]
    mln = read(MLN, "mln")
    for _ in range(1000):
        mutant = list(tokens)
        for at in rng.integers(len(tokens), size=rng.integers(1, 4)):
            new = [tokens, strangers, [""]][rng.integers(3)]
            mutant[at] = new[rng.integers(len(new))] + mutant[at] * rng.integers(2)
        try:
            found = read("".join(mutant), extension)
        except pj.FormatError as error:
            assert re.search(r", line \d+: ", str(error))
            outcomes.add("refused")
            continue
        try:
            found.ground() if extension == "mln" else mln.ground(found)
            outcomes.add("grounded")
        except (pj.EvidenceError, pj.ImpossibleEvidence):
            pass
    assert outcomes == {"refused", "grounded"}


def test_published_values(shared_data):
    network = pj.load(shared_data / "mln/smokers-forclift/friendsmoker.mln").ground()
    assert_allclose(network.query("friends(Guy,Nima)")[True], 0.4580488556024473, rtol=1e-12)
    folder = shared_data / "mln/smokers-probcog"
    people = pj.io.read_database(folder / "smoking-test-peopleonly.db")
    found = pj.load(folder / "wts.smoking.mln").ground(people).marginals()
    expected = [0.3537297423387627, 0.5902867352545694]
    assert_allclose([found["Smokes(Ann)"][True], found["Cancer(Bob)"][True]], expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("folder", "asked"),
    [
        ("imdb", {"director", "male"}),
        ("univ", {"advisedBy", "student", "professor"}),
        ("uwcse", {"Professor"}),
        ("smokers-alchemy-tutorial", {"Cancer"}),
        ("smokers-forclift", {"smokes"}),
        ("smokers-probcog", {"Cancer"}),
    ],
)
def test_every_real_model_answers_with_every_database_beside_it(shared_data, folder, asked):
    for path in sorted((shared_data / "mln" / folder).glob("*.mln")):
        if path.name == "univ-train.mln":
            with pytest.raises(pj.FormatError, match="only lists objects"):
                pj.load(path)
            assert len(pj.io.read_database(path).objects["person"]) == 15
            continue
        mln = pj.load(path)
        mln = mln.with_weights(mln.weights + 0.01)
        for database in map(pj.io.read_database, sorted(path.parent.glob("*.db"))):
            objects = mln.objects_in(database)
            evidence = {fact: truth for fact, truth in database.items() if fact[0] not in asked}
            network = mln.ground(objects, evidence, closed=database.predicates - asked)
            assert {name.partition("(")[0] for name in network.variables} >= asked
            assert np.isfinite(network.log_partition())


def loaded(folder, text):
    (folder / "model.mln").write_text(text)
    return pj.load(folder / "model.mln")


def test_square_brackets_and_bare_propositions(tmp_path):
    mln = loaded(tmp_path, "Rain\nWet\nCold()\n1.5[Rain =>\n Wet ^ !Cold]\n0.5 [Cold v Rain]\n0.25 Wet\n")
    worlds = np.indices((2, 2, 2)).astype(bool)
    rain, wet, cold = worlds
    weights = np.exp(1.5 * (~rain | wet & ~cold) + 0.5 * (cold | rain) + 0.25 * wet)
    np.testing.assert_allclose(mln.ground().query(["Rain", "Wet", "Cold"]).values, weights / weights.sum())
    (tmp_path / "day.db").write_text("Rain\n!Cold\n?Wet")
    known = pj.io.read_database(tmp_path / "day.db")
    assert dict(known) == {("Rain",): True, ("Cold",): False, ("Wet",): None}


FAMILY = """person = {Ann, Bob, Cy}
Smokes(person)
person MotherOf(person)
1.2 Smokes(MotherOf(x)) => Smokes(x)
0.7 !Smokes(MotherOf(MotherOf(x))) ^ MotherOf(x) != Ann
"""


def family_weights(mothers):
    smokes = np.indices((2, 2, 2)).astype(bool)
    first = sum(~smokes[mother] | smokes[x] for x, mother in enumerate(mothers))
    second = sum(~smokes[mothers[mother]] & (mother != 0) for mother in mothers)
    return np.exp(1.2 * first + 0.7 * second)


def test_functions_of_objects(tmp_path):
    pj.save(loaded(tmp_path, FAMILY), tmp_path / "model.json")
    mln, atoms = pj.load(tmp_path / "model.json"), ["Smokes(Ann)", "Smokes(Bob)", "Smokes(Cy)"]
    (tmp_path / "some.db").write_text("Ann = MotherOf(Bob)\nBob = MotherOf(Cy)\n")
    some = pj.io.read_database(tmp_path / "some.db")
    every = pj.Database({**some, "MotherOf(Ann, Cy)": True})
    assert list(mln.ground(evidence=every).variables) == atoms
    unknown = sum(family_weights([mother, 0, 1]) for mother in range(3))
    for known, weights in (every, family_weights([2, 0, 1])), (some, unknown):
        network = mln.ground(evidence=known)
        assert network.log_partition() == pytest.approx(np.log(weights.sum()))
        for found in network.query(atoms), mln.query(None, atoms, known):
            np.testing.assert_allclose(found.values, weights / weights.sum())


def test_a_star_declares_a_closed_world(tmp_path):
    mln = loaded(tmp_path, "*Knows(pet, pet)\nBarks(pet)\n1.0 !Knows(x, y) v Barks(x)")
    pets, odds = {"pet": ["A", "B", "C"]}, np.array([np.e, 2 * np.e / (1 + np.e), 1])
    known = {"Knows(A, B)": True, "Knows(B, A)": None}
    network = mln.ground(pets, known)
    found = [network.query(f"Barks({pet})")[True] for pet in "ABC"]
    np.testing.assert_allclose(found, odds / (1 + odds))
    for given in known, mln.encode(pets, known):
        np.testing.assert_allclose(mln.marginals(pets, given)["Barks"][True], found)
        assert mln.log_partition(pets, given) == pytest.approx(network.log_partition())
    np.testing.assert_allclose(mln.marginals(pets)["Barks"][True], 0.5)
    assert mln.log_prob({"pet": ["A"]}) == pytest.approx(np.log(2 * np.e / (3 * np.e + 1)))


def test_a_variable_that_is_spelt_like_an_object_is_refused(tmp_path):
    text = "Smokes(person)\nperson = {ann, bob}\n2 Smokes(ann)"
    with pytest.raises(pj.FormatError, match=r'line 3: .*Write "ann" for the object'):
        loaded(tmp_path, text)
    with pytest.raises(pj.ModelError, match='Write "ann" for the object'):
        pj.MarkovLogic(["Smokes(person)"], ["Smokes(ann)"]).ground({"person": ["ann", "bob"]})
    network = loaded(tmp_path, text.replace("(ann)", '("ann")')).ground()
    assert network.query("Smokes(bob)")[True] == pytest.approx(0.5)


def test_a_fit_conditions_on_functions(tmp_path):
    known = {"MotherOf(Ann, Cy)": True, "MotherOf(Bob, Ann)": True, "MotherOf(Cy, Bob)": True}
    fit = loaded(tmp_path, FAMILY).fit({**known, "Smokes(Bob)": True}, max_iterations=1)
    weights = family_weights([2, 0, 1])
    assert fit.history[0] == pytest.approx(np.log(weights[0, 1, 0] / weights.sum()))
