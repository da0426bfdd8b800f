"""The manual's links, and the pages that `make docs` writes."""

import re

from tools import ROOT
from tools.pages.__main__ import texts


def test_what_make_docs_writes_is_current():
    assert [path.name for path, text in texts().items() if path.read_text() != text] == []


def test_every_link_in_the_manual_leads_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for name, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                titles = re.findall(r"\n#+ (.*)", target.read_text().lower())
                slugs = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]
                assert anchor in slugs, (page, name, anchor)
