import tomllib

import pytest
from packaging.requirements import Requirement

from tests.support.scripts import REPOSITORY_ROOT

PROJECT = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]


def find_requirement(name, texts):
    return next(requirement for requirement in map(Requirement, texts) if requirement.name == name)


def test_numpy_bound_admits_a_version_that_numba_supports():
    assert "2.5.5" in find_requirement("numpy", PROJECT["dependencies"]).specifier


@pytest.mark.parametrize(
    ("platform", "machine", "python_version", "has_wheel"),
    [
        ("linux", "x86_64", "3.14", True),
        ("darwin", "arm64", "3.14", True),
        ("win32", "AMD64", "3.14", True),
        ("linux", "aarch64", "3.14", False),
        ("win32", "ARM64", "3.14", False),
        ("linux", "x86_64", "3.15", False),
    ],
)
def test_image_extra_requires_resizer_only_where_it_has_a_wheel(platform, machine, python_version, has_wheel):
    marker = find_requirement("cykooz-resizer", PROJECT["optional-dependencies"]["image"]).marker
    environment = {"sys_platform": platform, "platform_machine": machine, "python_version": python_version}
    assert marker.evaluate(environment) is has_wheel
