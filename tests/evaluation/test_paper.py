"""The paper's published scores."""

import pytest

from mscan.data_prep.specs import DATASET_SPECS
from mscan.prototxt.recipe import ARCHITECTURES
from mscan.tools.evaluation.paper import PaperDataset, find_paper_cmc, load_paper_tables


@pytest.mark.parametrize("number", range(2, 12))
def test_each_row_names_a_known_model_and_dataset_and_fills_the_columns(number):
    table = load_paper_tables()[number]
    for row in table.rows:
        assert ARCHITECTURES[row.model].is_from_paper
        assert len(row.scores) == len(table.columns)
        for dataset in (row.trained_on, table.tested_on):
            assert (dataset.variant is None) == (DATASET_SPECS[dataset.name].default_variant is None)


def test_cmc_depends_on_the_variant_of_the_training_set():
    actual = find_paper_cmc("fusion", PaperDataset("cuhk03", "labeled"), PaperDataset("viper"), "single_query")
    assert actual == {1: 19.44, 10: 49.99, 20: 60.78, 30: 66.74}


def test_cmc_omits_map_and_learned_metrics():
    mars = PaperDataset("mars")
    assert find_paper_cmc("fusion", mars, mars, "multi_query") == {1: 78.28, 5: 91.97, 20: 96.87}


def test_model_outside_the_paper_has_no_cmc():
    market = PaperDataset("market1501")
    assert find_paper_cmc("plus", market, market, "single_query") == {}
