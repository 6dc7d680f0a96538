"""A prior that looks its own value up in a table has no mass outside that table."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import rebuilt
from pymc_rdim.compat import index_of

_LOOKUPS = ("Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1")


def _axes_indexed(entry: Any) -> int:
    """Count the axes of a table that one entry of an index uses up."""
    if getattr(entry, "dtype", "") == "bool":
        return entry.ndim
    is_new_axis = "NoneType" in repr(getattr(entry, "type", ""))
    return 0 if is_new_axis else 1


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
            axis += _axes_indexed(entry)
        if table is new(node.inputs[0]):
            return None
        return [pt.specify_shape(table[tuple(index)], node.outputs[0].type.shape)]

    (guarded,) = rebuilt([term], rule)
    return term if guarded is term else pt.switch(pt.isnan(guarded), -np.inf, guarded)
