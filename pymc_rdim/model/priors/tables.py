"""A prior that looks its own value up in a table has no mass outside that table."""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import rebuilt
from pymc_rdim.compat import index_of

_LOOKUPS = ("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1")


def is_foreign(rv: Variable) -> bool:
    """Say whether a prior's logp was written outside PyMC, and so may not check its support."""
    op = rv.owner.op
    return isinstance(op, CustomDistRV) or not type(op).__module__.startswith(
        ("pymc.", "pytensor.")
    )


def within_tables(term: Variable, value: Variable) -> Variable:
    """Return a prior's term, made −inf where it uses a table entry that its value runs past.

    For an integer that includes negative indices, which would count every category twice.
    """

    def rule(node: Apply, new: Callable[[Variable], Variable]) -> Sequence[Variable] | None:
        if type(node.op).__name__ not in _LOOKUPS or "float" not in node.outputs[0].dtype:
            return None
        table, *entries = map(new, node.inputs)
        index, axis = list(index_of(node.op, entries)), 0
        for i, entry in enumerate(index):
            dtype = getattr(entry, "dtype", "")
            if "int" in dtype and value in ancestors([entry]):
                # One more entry, NaN, stands for all outside. A switch may yet discard it.
                entry, length = pt.as_tensor(entry), table.shape[axis]
                lowest = -length if "float" in value.dtype else 0
                index[i] = pt.switch((entry >= lowest) & (entry < length), entry % length, length)
                outside = pt.full_like(table[(*[slice(None)] * axis, slice(1))], np.nan)
                table = pt.concatenate([table, outside], axis=axis)
            axis += (
                entry.ndim if dtype == "bool" else "NoneType" not in repr(getattr(entry, "type", 0))
            )
        if table is new(node.inputs[0]):
            return None
        return [pt.specify_shape(table[tuple(index)], node.outputs[0].type.shape)]

    (guarded,) = rebuilt([term], rule)
    return term if guarded is term else pt.switch(pt.isnan(guarded), -np.inf, guarded)
