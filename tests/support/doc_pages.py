"""Lists the documentation pages and runs their Python code blocks."""

import re

import numpy as np

from examples.synthetic_images import write_synthetic_images
from tests.support.scripts import REPOSITORY_ROOT, run_python

DOC_PAGES = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "CONTRIBUTING.md",
    *sorted((REPOSITORY_ROOT / "docs").glob("*.md")),
]

# As in a notebook, a block may await at its top level. `step` is a placeholder training step.
_BLOCK_RUNNER_SCRIPT = """
import ast, asyncio, sys

def step(*arguments):
    assert all(map(len, arguments))

for _block in sys.argv[1:]:
    if _coroutine := eval(compile(_block, "<block>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)):
        asyncio.run(_coroutine)
print("ran", len(sys.argv) - 1)
"""


def extract_code_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def list_pages_with_code(*, heavy):
    """Return the pages whose code uses torch, JAX or Ray if `heavy`, and otherwise the other pages with code."""
    framework_pattern = re.compile(r"\b(torch|jax|ray)\b")
    pages = []
    for page in DOC_PAGES:
        source = "".join(extract_code_blocks(page))
        if source and heavy == bool(framework_pattern.search(source)):
            pages.append(page)
    return pages


def create_example_files(directory):
    """Create in `directory` the photos that documentation examples read."""
    write_synthetic_images(directory / "photos", 16)


def create_audio_and_video_files(directory):
    """Create in `directory` the recordings and videos that the guide reads."""
    import soundfile

    from examples.video_clips import write_synthetic_video

    (directory / "recordings").mkdir()
    for index in range(2):
        soundfile.write(directory / f"recordings/{index}.wav", np.zeros(16_000), 8_000)
        write_synthetic_video(directory / f"videos/{index}.mp4", "left", 20, 48, 64, seed=index)


def assert_code_blocks_run(page, directory, **options):
    create_example_files(directory)
    if page.name == "guide.md":
        create_audio_and_video_files(directory)
    code_blocks = extract_code_blocks(page)
    assert run_python("-c", _BLOCK_RUNNER_SCRIPT, *code_blocks, cwd=directory, **options).endswith(
        f"ran {len(code_blocks)}\n"
    )
