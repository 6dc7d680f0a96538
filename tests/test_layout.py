"""Imports point down the package's layers only, and no folder is crowded."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import pymc_rdim

PACKAGE = Path(pymc_rdim.__file__).parent
UTILITIES = {"budgets", "deadline", "stages", "storage", "numerics", "errors", "compat"}
# From the top down. The parts of one layer may import each other.
LAYERS = (
    {"__init__", "sampling", "comparison", "inspection", "steps"},
    {"results", "runs"},
    {"normalising"},
    {"involutions"},
    {"model"},
    {"backend", "calls"},
    {"fit"},
    {"check"},
    {"reductions"},
    {"learning"},
    {"search"},
    {"densities"},
    {"exact"},
    UTILITIES,
)
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
MOST_MODULES = 12


def imported_parts(module, source):
    """Yield the parts of the package that a module imports, anywhere in it and however spelled."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = ".".join(["pymc_rdim", *module.parent.parts])
            origin = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{origin}.{alias.name}" for alias in node.names]
        for top, part, *_ in (f"{name}.__init__".split(".") for name in names):
            if top == "pymc_rdim":
                yield part if part in DEPTH else "__init__"


def forbidden_imports(module, source):
    own = module.with_suffix("").parts[0]
    allowed = {part for part in DEPTH if DEPTH[part] >= DEPTH[own]}
    if own == "check":  # It must share no assumption with the fit.
        allowed = {"check", "exact", *UTILITIES}
    return sorted(set(imported_parts(module, source)) - allowed)


def test_imports_point_down():
    modules = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    found = {str(m): forbidden_imports(m, (PACKAGE / m).read_text("utf-8")) for m in modules}
    assert {module: parts for module, parts in found.items() if parts} == {}


@pytest.mark.parametrize(
    ("module", "source", "part"),
    [
        ("exact/chain.py", "from pymc_rdim.fit.envelope import Envelope", "fit"),
        ("exact/chain.py", "def f():\n    import pymc_rdim.search.start", "search"),
        ("exact/chain.py", "from ..densities import mixture", "densities"),
        ("model/target.py", "from pymc_rdim import Envelope", "__init__"),
        ("check/drift.py", "from pymc_rdim import densities, exact", "densities"),
    ],
)
def test_a_forbidden_import_is_seen(module, source, part):
    assert forbidden_imports(Path(module), source) == [part]


def test_no_folder_has_more_than_a_dozen_modules():
    folders = {path.parent for path in PACKAGE.rglob("*.py")}
    counts = {f.name: sum(p.stem != "__init__" for p in f.glob("*.py")) for f in folders}
    assert {name: count for name, count in counts.items() if count > MOST_MODULES} == {}
