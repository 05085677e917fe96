"""Every public function and class has a docstring with an example that runs."""

import doctest
import inspect
import shutil

import pytest

import pipeline
import stages
from tests.support.doc_pages import create_example_files

PUBLIC_OBJECTS = {
    f"{package.__name__}.{name}": getattr(package, name)
    for package in (pipeline, stages)
    for name in package.__all__
    if callable(getattr(package, name))
}


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    create_example_files(directory)
    return directory


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_public_docstring_has_example_that_runs(name, example_directory, tmp_path, monkeypatch):
    # Not `inspect.getdoc`, which would accept a docstring inherited from a base class.
    docstring = inspect.cleandoc(PUBLIC_OBJECTS[name].__doc__ or "")
    assert "Example:" in docstring, f"the docstring of {name} has no Example: section"
    # The globals are empty, so an example must import every name that it uses.
    test = doctest.DocTestParser().get_doctest(docstring, {"__name__": "__main__"}, name, None, None)
    assert test.examples, f"the Example: section of {name} has no >>> line"

    shutil.copytree(example_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    report = []
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    result = runner.run(test, out=report.append)
    assert result.failed == 0, "".join(report)
