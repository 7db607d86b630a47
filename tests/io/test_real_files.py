"""Files as other tools saved them. These tests skip where the shared data is not beside the checkout."""

import gzip
import re
from math import prod

import numpy as np
import pytest

import pgmjax as pj

REFUSED = {
    "odd_agrum_short_table.bif": "needs 12 numbers, not 10",
    "odd_cibn_no_tables.bif": "no probabilities",
    "repository_carpo.bif": "noisy-MAX",
}


def text_of(path):
    return (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()


def test_every_bif_sample_loads_whole_or_is_refused_by_name(shared_data):
    paths = [*shared_data.glob("formats/bif/*"), *shared_data.glob("networks/*.bif.gz")]
    assert len(paths) > 20
    for path in paths:
        if path.name in REFUSED:
            with pytest.raises(pj.FormatError, match=REFUSED[path.name]):
                pj.load(path)
        else:
            declared = re.findall(r'^variable\s+"?([^\s"]+)', text_of(path), re.MULTILINE)
            assert list(pj.load(path).variables) == declared, path.name


def test_each_row_of_a_bnlearn_network_lands_under_its_labels(shared_data):
    for name in ("alarm", "child", "insurance", "hepar2"):
        path = shared_data / "networks" / f"{name}.bif.gz"
        model = pj.load(path)
        for child, body in re.findall(r"probability \( (\S+) \|.*?\{(.*?)\}", text_of(path), re.DOTALL):
            cpd = model.cpd(child)
            for labels, row in re.findall(r"\((.*)\) (.*);", body):
                at = tuple(model.states[p].index(s) for p, s in zip(cpd.parents, labels.split(", ")))
                np.testing.assert_allclose(cpd.values[at], np.array(row.split(", "), float), atol=1e-6)


def test_a_bif_table_agrees_with_its_uai_twin(shared_data):
    bif = pj.load(shared_data / "formats/bif/javabayes_dog.bif")
    uai = pj.load(shared_data / "formats/uai/agrum_dog.uai")
    for ours, twin in zip(bif.factors, uai.factors, strict=True):
        np.testing.assert_array_equal(ours.values, twin.values)


def test_uai_samples_hold_their_numbers_as_written(shared_data):
    paths = list(shared_data.glob("formats/uai/*.uai"))
    assert len(paths) > 10
    for path in paths:
        model = pj.load(path)
        numbers = [len(model.variables), *map(len, model.states.values()), len(model.factors)]
        numbers += [n for factor in model.factors for n in (len(factor.scope), *factor.scope)]
        numbers += [n for factor in model.factors for n in (prod(factor.sizes), *factor.values.ravel())]
        assert numbers == [float(word) for word in re.sub("#.*", "", text_of(path)).split()[1:]], path.name


@pytest.mark.filterwarnings("ignore:.*declares no evidence")
def test_every_evidence_and_query_file_fits_its_model(shared_data):
    paths = [*shared_data.glob("**/*.evid"), *shared_data.glob("**/*.query")]
    assert len(paths) > 100
    for path in paths:
        model = path.with_suffix("") if path.with_suffix("").exists() else path.with_suffix(".gz")
        sizes = [len(states) for states in pj.load(model).states.values()]
        if path.suffix == ".query":
            assert max(pj.io.read_uai_query(path)) < len(sizes), path.name
        else:
            assert all(state < sizes[v] for v, state in pj.io.read_uai_evidence(path).items()), path.name
