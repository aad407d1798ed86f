"""The package's layers, and the manual's links and names."""

import ast
import re
from pathlib import Path

import pytest

from boundary_jax.config import leaves, packaged_configs
from boundary_jax.configs import base

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
VOCABULARY = {"trajectory", "errors", "digests", "urls"}
MAY_IMPORT = {
    "trajectory": set(),
    "protocol": set(),
    "rewards": {"protocol"},
    "data": set(),
    "model": set(),
    "retrieval": {"data", "model"},
    "rollout": {"protocol", "rewards", "prompts", "model", "retrieval", "layouts"},
    "evaluation": {"protocol", "data", "rewards", "rollout"},
    "analysis": {
        "api",
        "cache",
        "config",
        "configs",
        "data",
        "rewards",
        "evaluation",
        "outputs",
        "run_folder",
        "wiki18",
    },
}


def imports():
    """Each part of the package, with every module that it imports."""
    for path in (ROOT / "boundary_jax").rglob("*.py"):
        part = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                yield from ((part, f"{getattr(node, 'module', '')}.{name.name}".lstrip(".")) for name in node.names)


def test_imports_point_one_way():
    for part, module in imports():
        package, *inner = f"{module}.api".split(".")  # The package itself stands for its interface.
        assert package not in ("torch", "tensorflow"), (part, module)
        assert package != "absl" or part == "cli", (part, module)
        assert package != "pickle" or part == "training", (part, module)  # Between a run's own processes.
        if part in ("trajectory", "protocol", "rewards", "data", "analysis"):
            assert package not in ("jax", "flax"), (part, module)
        if package == "boundary_jax" and inner[0] != part:
            assert inner[0] != "cli" or part == "__main__", (part, module)
            assert inner[0] != "analysis" or part in ("cli", "api"), (part, module)
            assert part not in MAY_IMPORT or inner[0] in MAY_IMPORT[part] | VOCABULARY, (part, module)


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
