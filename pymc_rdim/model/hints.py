"""What the user passed as ``initvals``, as flat vectors."""

from collections.abc import Mapping
from typing import Any

from pymc_rdim.errors import ModelError
from pymc_rdim.model.initial import initial_point
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array


def hints_from(target: Target, initvals: Any) -> list[Array]:
    """Return flat vectors for what ``pm.sample`` accepts as ``initvals``."""
    listed = [initvals] if isinstance(initvals, Mapping) else [] if initvals is None else initvals
    known = {*target.model.named_vars, *target.point}
    for name in (key for values in listed for key in values or {} if isinstance(key, str)):
        if name not in known:
            raise ModelError(
                f"initvals names {name!r}; use {[v.name for v in target.model.free_RVs]}."
            )
    return [target.space.flatten(initial_point(target.model, values)) for values in listed]
