import shutil

import pytest

from mscan.tools.reproduction.ship import ship_features
from mscan.tools.runs import models
from tests import layouts
from tests.reproduction.support import build_market_argv
from tests.support import run_cli


@pytest.fixture(scope="session")
def market_output(create_once, market, caffe):
    """The output directory of Tables 2, 7, 8 and 9, with one iteration per model. Tests must not modify it."""
    return create_once("market_tables", lambda path: run_cli(*build_market_argv(market, path)))


@pytest.fixture
def market_output_copy(market_output, tmp_path):
    return shutil.copytree(market_output, tmp_path / "output")


@pytest.fixture(scope="session")
def viper(create_once):
    return create_once("reproduction_viper", layouts.write_viper)


@pytest.fixture
def shipped_directory(tmp_path, monkeypatch):
    """An empty replacement for models/."""
    monkeypatch.setattr(models, "SHIPPED_DIRECTORY", tmp_path / "models")
    return models.SHIPPED_DIRECTORY


@pytest.fixture
def ship_models(shipped_directory, market_output):
    """A function that ships models of ``market_output`` into ``shipped_directory``, and returns their directories."""

    def ship_by_name(*model_names):
        return [ship_features(market_output / f"features/market1501-{name}.caffe.h5") for name in model_names]

    return ship_by_name
