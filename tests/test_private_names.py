"""The private names of PyMC and PyTensor are used in `compat` alone, and all still exist."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "pymc_rdim"
# Each name, under the class or module whose source must still spell it.
PRIVATE = {
    "pymc.backends.ndarray:NDArray": ["_stats"],
    "pymc.backends.report:SamplerReport": ["_n_tune", "_n_draws", "_t_sampling"],
    "pymc.distributions.mixture": ["_HurdleRV"],
    "pymc.distributions.multivariate": ["_LKJCholeskyCovRV"],
    "pymc.step_methods.compound": [
        "__newargs",
        "_state_class",
        "_progressbar_config",
        "_make_progressbar_update_functions",
    ],
    "pytensor.graph.op:Op": ["_output_type_depends_on_input_value"],
    "pytensor.scan.op:Scan": ["_fn"],
}
OF_NAMED_TUPLES = {"_asdict", "_fields", "_replace"}


def test_no_private_name_has_gone():
    gone = [
        f"{name} from {owner}"
        for owner, names in PRIVATE.items()
        for name in names
        if not re.search(rf"\b{name}\b", inspect.getsource(pkgutil.resolve_name(owner)))
    ]
    assert gone == []


def private_names(path):
    """Return the private names that a module defines, and those that it takes from elsewhere."""
    defined, taken = set(), set()
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            (defined if ast.unparse(node.value) == "self" else taken).add(node.attr)
        elif isinstance(node, ast.alias):
            taken.update(node.name.split("."))
    return [{name for name in names if re.match("_[a-zA-Z]", name)} for names in (defined, taken)]


def test_only_compat_uses_them_and_each_is_listed():
    found = {path: private_names(path) for path in PACKAGE.rglob("*.py")}
    ours = OF_NAMED_TUPLES.union(*(defined for defined, _ in found.values()))
    listed = {name for names in PRIVATE.values() for name in names}
    strays = [
        f"{name} in {path.relative_to(PACKAGE)}"
        for path, (_, taken) in found.items()
        for name in taken - ours
        if path.stem != "compat" or name not in listed
    ]
    assert strays == []
