import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("plugins/*/README.md"))]


def test_the_options_page_is_current():
    generator = runpy.run_path(str(ROOT / "docs" / "generate_options.py"))
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["page"](), "Run docs/generate_options.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```$", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
