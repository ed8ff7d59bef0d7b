"""Which file may import which. Imports inside functions and for typing alone count too."""

import ast
import collections
import graphlib
import re

from helpers import ROOT

LAYERS = ["messages", "stores", "actors", "hosts", "dashboard", "cli"]
CONCERNS = ["scanner", "worker", "relay", "spots", "ttl", "capture"]
# Inside `actors`, from the bottom up. The built-in actors are written as a user's are.
LEVELS = {"runtime": 0, "client": 1, "system": 2, "actor": 3} | dict.fromkeys(CONCERNS, 4)
LEVELS["tasks"] = 5  # it builds on the worker and the scanner


def imports_of(path):
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = (
                *package[: len(package) - node.level + 1],
                *filter(None, (node.module or "").split(".")),
            )
            yield from (
                (*base, each.name) if (*base, each.name) in FILES else base for each in node.names
            )
        elif isinstance(node, ast.Import | ast.ImportFrom):
            assert "tickwright" not in ast.unparse(node), f"{path}: our own imports are relative"


FILES = {
    tuple(part for part in path.relative_to(ROOT).with_suffix("").parts if part != "__init__"): path
    for layer in LAYERS
    for path in (ROOT / layer).rglob("*.py")
}
IMPORTS = {module: set(imports_of(path)) for module, path in FILES.items()}
EDGES = [(module, target) for module, targets in IMPORTS.items() for target in targets]


def test_no_files_import_each_other_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(IMPORTS).static_order())) == len(FILES) > 150


def test_imports_run_one_way():
    for module, target in EDGES:
        # The first exports what was released from there. Django wants its command in the app.
        if module != ("actors",) and "management" not in module:
            assert LAYERS.index(target[0]) <= LAYERS.index(module[0]), (module, target)


def test_the_command_and_the_dashboard_use_only_the_public_api():
    for module, target in EDGES:
        if module[0] in ("cli", "dashboard") and target[0] != module[0]:
            assert len(target) == 1 or target == ("hosts", "django"), (module, target)


def test_inside_actors_each_part_imports_only_those_below_it():
    for module, target in EDGES:
        if module[0] == target[0] == "actors" and module[1:] and module[1] != target[1]:
            assert LEVELS[target[1]] < LEVELS[module[1]], (module, target)


def test_the_folders_of_the_runtime_and_of_the_client_import_one_way():
    folders = collections.defaultdict(set)
    for module, target in EDGES:
        if module[:2] == target[:2] in (("actors", "runtime"), ("actors", "client")):
            folders[module[:3]] |= {target[:3]} - {module[:3]}
    assert len(list(graphlib.TopologicalSorter(folders).static_order())) > 12


def test_the_built_in_actors_use_what_their_context_offers():
    for module, path in FILES.items():
        if module[1:2] and module[1] in CONCERNS:
            assert not re.search(r"context\.(services|_\w+)", path.read_text()), module


def test_the_runtime_knows_no_store():
    used = {target[0] for module, target in EDGES if module[:2] == ("actors", "runtime")}
    assert used == {"actors", "messages"}
