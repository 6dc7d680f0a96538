"""The auxiliary variable z of an involutive move: its draws and its density."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.rearranging.sums import added
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.target.space import Space
from pymc_rdim.model.draws import RandomFunction, drawer, shape_of
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array, Rng


class Auxiliary:
    """The user's distributions for z, which may depend on the state.

    Attributes
    ----------
    symbols : list of Variable
        One tensor for each distribution.
    argument : Variable or dict
        Those tensors as the user's involution takes them.
    log_density : Variable
        log q(z|x), in terms of ``symbols`` and the model's value variables.
    """

    def __init__(self, target: Target, auxiliary: Any) -> None:
        model = target.model
        is_function = callable(auxiliary) and not isinstance(auxiliary, Variable | type)
        given = auxiliary({v.name: v for v in model.value_vars}) if is_function else auxiliary
        dists = dict(given) if isinstance(given, Mapping) else {"z": given}
        _require_unnamed(dists, model)
        used = set(ancestors(dists.values()))
        self._inputs = [variable for variable in model.value_vars if variable in used]
        self._target, self._dists = target, list(dists.values())
        start = {variable: target.point[variable.name] for variable in self._inputs}
        self.space = Space(
            tuple(map(str, dists)),
            tuple(shape_of(dist, start) for dist in self._dists),
            tuple(dist.dtype for dist in self._dists),
        )
        self.symbols = [
            pt.tensor(dtype=dtype, shape=shape)
            for dtype, shape in zip(self.space.dtypes, self.space.shapes, strict=True)
        ]
        self.argument = (
            dict(zip(dists, self.symbols, strict=True))
            if isinstance(given, Mapping)
            else self.symbols[0]
        )
        logps = (pm.logp(dist, z).sum() for dist, z in zip(self._dists, self.symbols, strict=True))
        self.log_density = added(list(logps))
        self._prepare_draws()

    def _prepare_draws(self) -> None:
        self._drawers: list[Callable[[Rng, int], Array]] = []
        self._conditional: RandomFunction | None = None
        if self._inputs:
            flat = pt.concatenate([dist.ravel().astype("float64") for dist in self._dists])
            options = self._target.compile_kwargs or {}
            self._conditional = RandomFunction(self._inputs, [flat], **options)
        else:
            self._drawers = [drawer(dist) for dist in self._dists]

    @property
    def follows_state(self) -> bool:
        """Whether z must be drawn one at a time, given the state."""
        return self._conditional is not None

    def seed(self, rng: Rng) -> None:
        """Seed the draws that `draw_given` makes."""
        if self._conditional is not None:
            self._conditional.seed(rng)

    def draw_given(self, point: Mapping[str, Array]) -> Array:
        """Return one flat z for a state."""
        assert self._conditional is not None
        return self._conditional.function(*(point[variable.name] for variable in self._inputs))[0]

    def draw(self, rng: Rng, count: int) -> Array:
        """Return rows of flat z, when it does not follow the state."""
        columns = [draw(rng, count).reshape(count, -1) for draw in self._drawers]
        return np.concatenate([np.empty((count, 0)), *columns], axis=1, dtype=float)


def _require_unnamed(dists: Mapping[str, Any], model: pm.Model) -> None:
    for name, dist in dists.items():
        if not isinstance(dist, Variable) or dist.owner is None or dist in model.basic_RVs:
            raise TypeError(
                f"The auxiliary {name!r} must be an unnamed distribution such as "
                "pm.Normal.dist(), a dict of them, or a function of the state that returns "
                f"one; got {dist!r}."
            )
    if named := set(ancestors(dists.values())) & set(model.basic_RVs):
        raise ModelError(
            f"The auxiliary uses the model's {sorted(v.name for v in named)}. Pass a function, and "
            f"take values from its argument, whose keys are {[v.name for v in model.value_vars]}."
        )
