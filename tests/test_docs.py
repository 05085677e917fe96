"""The code blocks, links and stage reference of the documentation."""

import re

import pytest

import stages as st
from tests.support.doc_pages import DOC_PAGES, assert_code_blocks_run, list_pages_with_code
from tests.support.scripts import REPOSITORY_ROOT


@pytest.mark.parametrize("page", list_pages_with_code(heavy=False), ids=lambda page: page.name)
def test_doc_page_code_blocks_run(page, tmp_path):
    assert_code_blocks_run(page, tmp_path)


@pytest.mark.parametrize("page", DOC_PAGES, ids=lambda page: page.name)
def test_doc_page_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


def test_reference_page_lists_every_stage():
    reference = (REPOSITORY_ROOT / "docs/reference.md").read_text()
    assert [name for name in st.__all__ if not re.search(rf"`{name}[(`]", reference)] == []
