"""The manual's links and names."""

import re
from pathlib import Path

import pytest

from boundary_jax.config import leaves, packaged_configs
from boundary_jax.configs import base

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings], target


def test_the_manual_names_every_config_and_field():
    manual = "".join(page.read_text() for page in PAGES)
    for name in [*packaged_configs(), *(path.rpartition(".")[2] for path, _ in leaves(base.defaults()))]:
        assert re.search(rf"[`.]{name}`", manual), name
