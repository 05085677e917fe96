"""Installs the wheel, the sdist and the git URL in a clean environment outside the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from examples.synthetic_images import write_synthetic_images
from tests.support.scripts import REPOSITORY_ROOT

pytestmark = pytest.mark.timeout(600)

PRINT_TYPE_MARKERS = """
from importlib.resources import files
print(*(files(package) / "py.typed" for package in ("pipeline", "stages")), sep="\\n")
"""


def run_command(*command, cwd, **environment):
    base_environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(
        command, cwd=cwd, env=base_environment | environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def build_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("built")
    run_command(sys.executable, "-m", "build", "--outdir", directory, REPOSITORY_ROOT, cwd=directory)
    write_synthetic_images(directory / "photos", 70)
    return directory


@pytest.mark.parametrize("distribution", ["wheel", "sdist", "git"])
@pytest.mark.parametrize("version", ["3.14", "3.15"])
def test_installed_package_runs_photo_example(build_directory, tmp_path, version, distribution):
    if not shutil.which(f"python{version}"):
        pytest.skip(f"needs python{version}")
    (wheel,) = build_directory.glob("*.whl")
    (sdist,) = build_directory.glob("*.tar.gz")
    url = {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": f"git+{REPOSITORY_ROOT.as_uri()}"}[
        distribution
    ]
    python = tmp_path / "env/bin/python"
    run_command(f"python{version}", "-m", "venv", "env", cwd=tmp_path, PYENV_VERSION=version)
    run_command(python, "-m", "pip", "install", "--no-compile", f"headrace[image] @ {url}", cwd=tmp_path)

    shutil.copy(REPOSITORY_ROOT / "examples/photos.py", tmp_path)
    output = run_command(python, "photos.py", build_directory / "photos", cwd=tmp_path)
    assert re.findall(r"(\d+) images,", output) == ["70"] * 5
    markers = run_command(python, "-c", PRINT_TYPE_MARKERS, cwd=tmp_path).splitlines()
    assert len(markers) == 2
    assert all(f"env/lib/python{version}/" in marker and os.path.isfile(marker) for marker in markers)
