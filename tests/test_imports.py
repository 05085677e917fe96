"""Import behaviour: shadowing by user modules, and the modules that an import loads."""

import ast
import inspect
from importlib import import_module

import pytest

import stages
from pipeline import extension
from tests.support.scripts import run_python, start_python


@pytest.mark.parametrize("user_module", ["pipeline.py", "pipeline/__init__.py"])
def test_import_with_shadowing_pipeline_module_explains_and_does_not_run_it(tmp_path, user_module):
    (tmp_path / user_module).parent.mkdir(exist_ok=True)
    (tmp_path / user_module).write_text("print('ran')")
    with start_python("-c", "import stages", cwd=tmp_path) as process:
        stdout, stderr = process.communicate()
    assert stdout == ""
    assert f"{tmp_path / user_module} comes first on sys.path and shadows it" in stderr


def test_import_with_data_directory_named_pipeline_succeeds(tmp_path):
    (tmp_path / "pipeline").mkdir()
    assert run_python("-c", "import stages; print(stages.source([3]).peek())", cwd=tmp_path) == "[3]\n"


def test_import_loads_no_optional_dependency_and_pipeline_does_not_load_stages():
    script = "import sys, pipeline; print('stages' in sys.modules); import stages; print(*sys.modules)"
    pipeline_imports_stages, *modules = run_python("-c", script).split()
    assert pipeline_imports_stages == "False"
    assert not {"PIL", "fsspec", "rich", "matplotlib", "torch", "jax", "ray", "pyarrow"} & set(modules)


def test_import_of_one_stage_loads_neither_other_stages_nor_engine():
    modules = run_python("-c", "import sys; from stages import batch; print(*sys.modules)").split()
    assert "stages.transforms.batch" in modules
    assert not {"stages.formats", "stages.image", "pipeline.runtime.engine"} & set(modules)


@pytest.mark.parametrize(
    ("statement", "slow_modules"),
    [
        ("import stages", {"asyncio", "anyio", "tempfile", "pipeline.runtime", "pipeline.workers"}),
        (
            "import pipeline.workers.fork_server; from stages import batch, map, source",
            {"asyncio", "tempfile", "pipeline.executors"},
        ),
    ],
    ids=["stages", "fork server"],
)
def test_import_of_entry_point_loads_no_slow_module(statement, slow_modules):
    modules = run_python("-c", f"import sys; {statement}; print(*sys.modules)").split()
    assert not slow_modules & set(modules)


def test_extension_names_for_type_checkers_resolve_to_same_objects():
    for node in ast.walk(ast.parse(inspect.getsource(extension))):
        if isinstance(node, ast.ImportFrom):
            [alias] = node.names
            assert getattr(extension, alias.name) is getattr(import_module(node.module), alias.name)


def test_lazy_names_match_names_for_type_checkers():
    tree = ast.parse(inspect.getsource(stages))
    typed_names = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias)}
    assert typed_names - {None, "jax", "torch"} == set(stages.__all__)
    assert all(callable(getattr(stages, name)) for name in stages.__all__)
