import importlib
import pkgutil
import re
import subprocess
import sys

import pytest
from helpers import ROOT, run_python, slow_on_each_store

PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in page.read_text() and page.name != "tutorial.md"  # which has its own test
]
LAYERS = ["messages", "stores", "actors", "hosts", "dashboard", "cli"]


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    result = run_python("\n".join(blocks), cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")


@slow_on_each_store
@pytest.mark.thorough
def test_the_demo(tmp_path, kind, store):
    command = [sys.executable, "-m", "tickwright.cli", "demo"]
    command += ["--store", store] * (kind != "sqlite")
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert "no index missing or repeated" in result.stdout
    assert "5,000 of 5,000 timers ran" in result.stdout
    assert "every room is back" in result.stdout
    assert list(tmp_path.iterdir()) == []


def test_the_public_names_are_those_that_we_keep():
    """A name may be added to the file. None may leave it: programs depend on each."""
    exported = [
        f"{layer}.{name}"
        for layer in LAYERS
        for name in importlib.import_module(f"tickwright.{layer}").__all__
    ]
    assert all(pkgutil.resolve_name(f"tickwright.{name}") for name in exported)
    assert sorted(exported) == (ROOT / "tests/data/public_names.txt").read_text().split()


def test_the_public_names_of_the_django_app():
    code = """
        from django.conf import settings
        settings.configure()
        import tickwright.hosts.django as app
        print(*app.__all__)
    """
    assert run_python(code).stdout == "Backend manual_node model_shape outbox start system\n"


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_the_links_of_a_page_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\(([^):]+)\)", page.read_text())
    ):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings]
