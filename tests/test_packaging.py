"""The wheel, and what the package promises about its names."""

import doctest
import inspect
import shutil
import subprocess
import sys
import zipfile

import pytest

import scatterops

from .processes import ROOT, run_python


def test_the_wheel_is_pure_and_works_outside_the_checkout(tmp_path):
    pytest.importorskip("build")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "scatterops", source / "scatterops")
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(source / "dist" / f"scatterops-{scatterops.__version__}-py3-none-any.whl") as wheel:
        wheel.extractall(site)
    modules = {path.relative_to(ROOT) for path in (ROOT / "scatterops").rglob("*.py")}
    assert {path.relative_to(site) for path in site.rglob("*.py")} == modules
    assert (site / "scatterops" / "py.typed").exists()
    run_python(f"""
        import sys
        sys.path.insert(0, {str(site)!r})
        import numpy as np, scatterops
        assert scatterops.__file__.startswith({str(site)!r})
        assert scatterops.scatter_sum(np.ones(2), np.array([1, 1])).tolist() == [0, 2]
    """)


@pytest.mark.parametrize("module", ["scatterops", "scatterops.pyg", "scatterops.distributed"])
def test_every_public_name_has_an_example_and_is_in_the_manual(module):
    module, manual = pytest.importorskip(module), (ROOT / "docs" / "api.md").read_text()
    for name in module.__all__:
        assert ">>> " in inspect.getdoc(getattr(module, name)), name
        assert name in manual


def test_the_readme_example():
    pytest.importorskip("torch")
    example = (ROOT / "README.md").read_text().split("```pycon\n")[1].split("```")[0]
    results = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(example, {}, "README", None, 0))
    assert results.attempted and not results.failed
