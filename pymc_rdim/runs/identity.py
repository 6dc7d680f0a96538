"""Whether a saved envelope was fitted to this very model and data."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
import scipy
from pytensor.graph.basic import Constant

from pymc_rdim.backend.graph import all_nodes, core_op, is_opaque
from pymc_rdim.exact.posterior import Problem
from pymc_rdim.fit.envelope import Envelope
from pymc_rdim.model.target import Target
from pymc_rdim.search.modes import scatter

PROBES = 16  # The user's code is known only by its results, so some are kept from across the prior.


def stamped(envelope: Envelope, target: Target, problem: Problem) -> Envelope:
    """Return an envelope with what `is_fitted_to` will compare."""
    landmarks = envelope.landmarks
    if target.is_opaque:
        x = problem.space.rounded(scatter(problem, np.random.default_rng(0), PROBES))
        landmarks = np.vstack([landmarks, np.column_stack([x, problem.log_density(x)])])
    return replace(envelope, digest=_digest(target), probes=landmarks)


def is_fitted_to(envelope: Envelope, target: Target, problem: Problem) -> bool:
    """Say whether the graph, the data and the user's code are what they were."""
    if envelope.probes is None or envelope.digest != _digest(target):
        return False
    logp, tolerance = problem.log_density(envelope.probes[:, :-1]), 1e3 * problem.space.resolution
    return bool(np.allclose(logp, envelope.probes[:, -1], rtol=max(tolerance, 1e-9), atol=1e-6))


def _digest(target: Target) -> str:
    """Hash the graph with its data. Another PyMC may build another, which only costs a fit."""
    hasher, numbers = hashlib.sha256(), {v: i for i, v in enumerate(target.symbols.values())}
    for node in all_nodes(target.terms.values()):
        op = core_op(node)
        hasher.update(_code(op) if is_opaque(op) else str(op).encode())
        for variable in (*node.inputs, *node.outputs):
            if variable not in numbers and isinstance(variable, Constant):
                hasher.update(_bytes(variable.data))
            hasher.update(b"%d," % numbers.setdefault(variable, len(numbers)))
    return hasher.hexdigest()


def _bytes(data: Any) -> bytes:
    if scipy.sparse.issparse(data):
        return b"".join(part.tobytes() for part in scipy.sparse.find(data))
    is_array = isinstance(data, np.ndarray | np.generic)
    return repr(data.shape).encode() + data.tobytes() if is_array else repr(data).encode()


def _code(op: Any) -> bytes:
    """Return the byte code of a black box, with the numbers that are written in it."""
    code = getattr(getattr(op, "fn", None), "__code__", None)
    if code is None:
        return type(op).__name__.encode()
    return code.co_code + repr([c for c in code.co_consts if np.isscalar(c)]).encode()
