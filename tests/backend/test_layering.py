"""The direction of the imports between the private packages."""

import ast
import importlib.util
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parents[2] / "jaxtls"
# Each package may import only itself and the packages before it.
LAYERS = [
    "_core",
    "_backend",
    "_linalg",
    "_statistics",
    "_windows",
    "_results",
    "_solvers",
    "_execution",
    "_api",
    "_arx",
]


def find_imports(layer):
    """Yield `file:line` and the parts of the absolute name for each import in package `layer`."""
    for path in sorted((SOURCE_DIRECTORY / layer).rglob("*.py")):
        relative_path = path.relative_to(SOURCE_DIRECTORY.parent)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names = [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                module = importlib.util.resolve_name(
                    "." * node.level + (node.module or ""), ".".join(relative_path.parent.parts)
                )
                names = [f"{module}.{alias.name}" for alias in node.names]
            else:
                continue
            for name in names:
                yield f"{relative_path}:{node.lineno}", name.split(".")


def test_every_private_package_is_a_layer():
    packages = {path.parent.name for path in SOURCE_DIRECTORY.glob("_*/__init__.py")}
    assert packages == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_package_imports_only_earlier_layers(layer):
    allowed = [["jaxtls", name] for name in LAYERS[: LAYERS.index(layer) + 1]]
    violations = [
        f"{location} imports {'.'.join(parts)}"
        for location, parts in find_imports(layer)
        if parts[0] == "jaxtls" and parts[:2] not in allowed
    ]
    assert violations == []


def test_solvers_do_not_import_barriers():
    barriers = ["jaxtls", "_backend", "barriers"]
    assert [location for location, parts in find_imports("_solvers") if parts[:3] == barriers] == []
