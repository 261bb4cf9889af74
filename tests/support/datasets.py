"""Loaders for the public data sets."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest

PROJECT_ROOT = Path(__file__).parents[2]
DATA_DIRECTORY = Path(os.environ.get("JAXTLS_DATA", PROJECT_ROOT.parent / "shared" / "data"))


def _get_data_path(name, file_name):
    if not DATA_DIRECTORY.is_dir():
        pytest.skip("The public data sets are absent. Set JAXTLS_DATA to their directory.")
    return DATA_DIRECTORY / name / file_name


def load_table(name, file_name="data.csv"):
    """Return a CSV file of the public data set `name` as a dataframe."""
    return pd.read_csv(_get_data_path(name, file_name))


def load_expected(name):
    """Return the contents of `expected.json` of the public data set `name`."""
    return json.loads(_get_data_path(name, "expected.json").read_text())
