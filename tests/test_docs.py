import re
from pathlib import Path

import pytest

PAGES = [Path("README.md"), *sorted(Path("docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readmes_snippet_gives_the_shape_that_it_states():
    [snippet], names = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.S), {}
    exec(snippet, names)
    assert names["logits"].shape == (2, 15, 8000)
