"""The private names of PyMC and PyTensor that are used, and what differs between their versions."""

from collections.abc import Sequence
from typing import Any

from pytensor.tensor.subtensor import indices_from_subtensor

try:
    from pytensor.tensor.linalg.summary import SLogDet
except ImportError:
    from pytensor.tensor.nlinalg import SLogDet

__all__ = ["SLogDet", "index_of", "is_lazy", "op_name", "scan_copy", "types_follow_values"]


def op_name(op: Any) -> str:
    """Return an Op's class name, the same whether or not PyMC marks the class as private."""
    return type(op).__name__.removeprefix("_")


def is_lazy(op: Any) -> bool:
    """Say whether an Op is ``ifelse``, whose module differs between PyTensor versions."""
    return type(op).__name__ == "IfElse"


def index_of(op: Any, entries: Sequence[Any]) -> tuple[Any, ...]:
    """Return the whole index of an indexing Op, given its inputs after the arrays."""
    # Before PyTensor 3, advanced indexing lists no positions: its inputs are the whole index.
    layout = getattr(op, "idx_list", ())
    return tuple(indices_from_subtensor(entries, layout) if layout else entries)


def scan_copy(op: Any, mode: Any = None) -> Any:
    """Return a ``Scan`` to run in place of the user's, which PyTensor 2 would rewrite."""
    is_frozen = hasattr(op, "clone_with_inner_graph")
    copy = op.clone_with_inner_graph(op.fgraph) if is_frozen else op.clone()
    copy._fn, copy.mode = None, mode or op.mode
    return copy


def types_follow_values(op: Any) -> bool:
    """Say whether an Op's output type can become more exact when an input becomes constant."""
    # To take it that it can is slower, but never wrong.
    return getattr(op, "_output_type_depends_on_input_value", True)
