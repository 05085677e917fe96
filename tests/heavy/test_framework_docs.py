import pytest

from tests.support.doc_pages import assert_code_blocks_run, list_pages_with_code


@pytest.mark.parametrize("page", list_pages_with_code(heavy=True), ids=lambda page: page.name)
def test_framework_doc_code_blocks_run(page, tmp_path):
    assert_code_blocks_run(page, tmp_path, quiet=False)
