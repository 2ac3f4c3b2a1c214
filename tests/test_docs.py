"""The Python examples and the links in the README and in docs/."""

import re
import shutil

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

import erpn_d2.engine
from tests.engine.helpers import TINY_ERPN_OVERRIDES
from tests.helpers import ROOT, flatten_overrides

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_python_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.fixture
def example_directory(trained_run, tiny_dataset, tmp_path, monkeypatch):
    """The working directory, with the files that the examples name. Training is shortened."""
    shutil.copytree(tiny_dataset, tmp_path / "path" / "to" / "cells")
    for name in "run", "baseline_run":
        shutil.copytree(trained_run.folder, tmp_path / name)
    for name in "a.jpg", "b.jpg":
        shutil.copy(tiny_dataset / "val" / "0000.jpg", tmp_path / name)
    train = erpn_d2.engine.train

    def train_briefly(data, output, overrides=(), **options):
        overrides = [*flatten_overrides(TINY_ERPN_OVERRIDES), *overrides]
        return train(data, output, overrides, **options | {"steps": 1})

    monkeypatch.setattr(erpn_d2.engine, "train", train_briefly)
    monkeypatch.chdir(tmp_path)
    registered_names = set(DatasetCatalog)
    yield tmp_path
    for name in set(DatasetCatalog) - registered_names:
        del DatasetCatalog[name], MetadataCatalog[name]


@pytest.mark.parametrize("page", list(filter(list_python_examples, PAGES)), ids=lambda p: p.name)
def test_python_examples_run(page, example_directory):
    namespace = {}  # an example may use the variables of earlier ones on its page
    for example in list_python_examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    assert len(namespace) > 1


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("projects/**/README.md"))], ids=lambda page: page.name
)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"
