"""The examples in the docs, the docstrings, the notebooks and the quickstart."""

import doctest
import importlib
import json
import pkgutil
import runpy

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from statsmodels.stats.diagnostic import acorr_ljungbox

import jaxtls._api
import jaxtls._arx
from tests.support.datasets import PROJECT_ROOT
from tests.support.long_tables import simulate_long_table

DOCTEST_PAGES = [
    p
    for p in (*sorted(PROJECT_ROOT.glob("*.md")), *sorted(PROJECT_ROOT.glob("docs/*.md")))
    if ">>>" in p.read_text()
]
quickstart = runpy.run_path(str(PROJECT_ROOT / "notebooks" / "quickstart.py"))


@pytest.mark.parametrize("page", DOCTEST_PAGES, ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore:.*scipy.odr:DeprecationWarning")
def test_doc_page_examples_pass(page, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    table = simulate_long_table(np.random.default_rng(0), (150, 90))
    table.time = table.time.dt.tz_convert(None)
    table.rename(columns={"x": "reference", "y": "reading"}).to_csv("readings.csv", index=False)
    if page.name == "odr.md":
        pytest.importorskip("scipy.odr")
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        assert not doctest.testfile(str(page), module_relative=False, encoding="utf-8").failed
    plt.close("all")


def test_docstring_examples_pass():
    packages = jaxtls._api, jaxtls._arx
    modules = [m for p in packages for m in pkgutil.iter_modules(p.__path__, f"{p.__name__}.")]
    results = [doctest.testmod(importlib.import_module(module.name)) for module in modules]
    failure_count, attempt_count = np.sum(results, axis=0)
    assert attempt_count
    assert not failure_count


def run_notebook(name):
    """Execute the notebook `name` and return its global variables.

    Assert that the saved notebook contains one image for each figure that it draws.
    """
    text, variables = (PROJECT_ROOT / "notebooks" / f"{name}.ipynb").read_text(), {}
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        for cell in json.loads(text)["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), variables)
    figure_count = len(plt.get_fignums())
    plt.close("all")
    assert 0 < figure_count == text.count('"image/png"')
    return variables


def test_every_notebook_has_a_test():
    names = {path.stem for path in PROJECT_ROOT.glob("notebooks/*.ipynb")}
    assert names == {"calibration", "drift", "field", "kalman", "training"}


def test_calibration_notebook_recovers_gain_of_outlier_pixel():
    variables = run_notebook("calibration")
    assert variables["worst_pixel"] == (20, 30)
    assert variables["robust_fit"].coef[0] == pytest.approx(variables["gain"][20, 30], abs=0.03)


def test_drift_notebook_alarms_only_after_drift_onset():
    alarms = run_notebook("drift")["shift"].abs() > 5
    assert not alarms[:"2026-06"].any()
    assert alarms["2026-11":].all()


def test_field_notebook_pcr_interpolates_better_than_ols():
    variables = run_notebook("field")
    X = variables["build_basis"](variables["positions"])[:, 1:]
    expected = variables["evaluate_field"](variables["positions"], variables["phases"])
    errors = {name: np.std(fit.predict(X) - expected) for name, fit in variables["fits"].items()}
    assert errors["pcr"] < 0.8 * errors["ols"]


def test_training_notebook_converges_to_true_rate():
    assert float(run_notebook("training")["rates"][-1]) == pytest.approx(0.8, abs=0.02)


def test_kalman_notebook_tracks_unobserved_outputs():
    variables = run_notebook("kalman")
    assert variables["model"].ok
    innovations = variables["innovations"][100:]
    assert innovations.var() == pytest.approx(1, abs=0.05)
    assert acorr_ljungbox(innovations, [20])["lb_pvalue"].item() > 0.01
    assert (variables["filter_error"][1:] < 0.8 * variables["simulation_error"][1:]).all()


def test_quickstart_tls_removes_ols_bias(capsys):
    quickstart["calibrate_sensors"](5000)
    *_, ols_line, tls_line = capsys.readouterr().out.splitlines()
    assert "bias -8." in ols_line
    assert "bias +0." in tls_line


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1,2.5\n2,\n3,4\n",
        "\ufeffY;X\r\n2,5;1\r\nNA;2\r\n;\r\n4;3\r\n",
        "Site 4\n\nx\tnote\ty\n1\ta, b\t2.5\n2\n# recalibrated\n3\t\t4\n",
    ],
)
def test_quickstart_parses_common_csv_dialects(tmp_path, text):
    (tmp_path / "data.csv").write_bytes(text.encode())
    values = quickstart["read_columns"](tmp_path / "data.csv", ["x", "y"])
    np.testing.assert_array_equal(values, [[1, 2.5], [2, np.nan], [3, 4]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,y\n1,2\n", "no line names all"),
        ("x;y\n1,234;2\n", "line 2: '1,234' in 'x' could have a decimal or a thousands comma"),
        ("x;y\n1.234;2,5\n", "line 2: '1.234' in 'x' could have a thousands point"),
        ('x,y\n"1,234.5",2\n', "line 2: '1,234.5' in 'x' has a thousands separator"),
        ("x,y\n", "no rows below the header"),
        ("x,y\n1,2\n3,high\n", "line 3: 'high' in 'y' is not a number"),
        ("x,y\n1,5,2,5\n", "line 2 has 4 cells"),
        ("day,x,y\nMon,1,2\nTotal,1,2\n", "line 3 holds totals"),
    ],
)
def test_quickstart_reports_cause_of_parse_error(tmp_path, text, message):
    (tmp_path / "data.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        quickstart["read_columns"](tmp_path / "data.csv", ["x", "y"])


@pytest.fixture
def line_file(tmp_path):
    (tmp_path / "line.csv").write_text("x,y\n0,0\n1,1\n2,1\n3,2\n")
    return tmp_path / "line.csv"


@pytest.mark.parametrize(
    ("noise", "first_line"),
    [(None, "No TLS fit, because its slopes depend on --noise"), (["1", "2"], "with noise 1 2")],
)
def test_quickstart_fits_tls_only_with_given_noise(line_file, capsys, noise, first_line):
    quickstart["fit_csv_file"](line_file, ["x"], "y", noise)
    output = capsys.readouterr().out
    assert first_line in output.splitlines()[0]
    assert ("TLS of y" in output) == bool(noise)
    assert "Least squares of y on x0 = x, which assumes that X is noise-free" in output


@pytest.mark.parametrize("noise", ["0.1", "1 2 3", "1 -1", "0 0", "0,5 1", "unknown"])
def test_quickstart_rejects_invalid_noise(line_file, noise):
    with pytest.raises(ValueError, match=f"--noise {noise} is not valid for 2 columns"):
        quickstart["fit_csv_file"](line_file, ["x"], "y", noise.split())
