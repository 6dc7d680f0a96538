"""Draws from a joint prior, parents first, to count the share that its transforms allow.

A transform that maps onto part of a distribution's support, as an ordering does, leaves the density
as it is there. So the prior's integral is the probability of that part.
"""

from collections.abc import Sequence

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.tensor.random.op import RandomVariable

from pymc_rdim.model.priors import laws
from pymc_rdim.model.target import Target
from pymc_rdim.normalising.constants import NORMALISED
from pymc_rdim.normalising.support_mass import only_restricts
from pymc_rdim.numerics import Array, Rng


def can_be_drawn(target: Target, rv: Variable) -> bool:
    """Say whether NumPy can draw a prior's entries one by one, from just the density it has."""
    op = rv.owner.op
    is_plain = isinstance(op, RandomVariable) and laws.kind(rv) in NORMALISED
    steps = laws.steps_of(target.model.rvs_to_transforms.get(rv))
    return is_plain and not any(op.ndims_params) and not op.ndim_supp and only_restricts(steps)


class AncestralSampler:
    """Draws the variables of a target that has only their priors' terms."""

    def __init__(self, target: Target, rvs: Sequence[Variable], rng: Rng) -> None:
        self._target, self._rng = target, rng
        self._draws = [_Draw(target, rv) for rv in rvs]

    def __call__(self, count: int) -> tuple[Array, Array]:
        """Return flat vectors, and log weights that are zero where the prior allows them."""
        target = self._target
        x = np.tile(target.space.flatten(target.point), (count, 1))
        is_allowed = np.ones(count, bool)
        for draw, where in zip(self._draws, target.space.slices, strict=True):
            values = draw(target.split(x), self._rng).reshape(count, -1)
            is_allowed &= np.isfinite(values).all(axis=1)
            x[is_allowed, where] = values[is_allowed]
        return x, np.where(is_allowed & (target.log_density(x) > -np.inf), 0.0, -np.inf)


class _Draw:
    """One variable's transformed values given its parents; NaN where the transform has none."""

    def __init__(self, target: Target, rv: Variable) -> None:
        model, self._op = target.model, rv.owner.op
        self._shape = target.point[model.rvs_to_values[rv].name].shape
        own, transform = rv.type(), model.rvs_to_transforms.get(rv)
        value = transform.forward(own, *rv.owner.inputs) if transform else own.copy()
        graphs = model.replace_rvs_by_values([value, *self._op.dist_params(rv.owner)])
        value, *parameters = target.prepare(graphs)
        self._parameters, self._forward = target.program(parameters), target.program([value], [own])
        self._dtype, self._context = rv.dtype, target.context

    def __call__(self, values: list[Array], rng: Rng) -> Array:
        size = (len(values[0]), *self._shape)
        parameters = [
            batch.reshape(len(batch), *[1] * (len(size) - batch.ndim), *batch.shape[1:])
            for batch in self._parameters(values, self._context)
        ]
        drawn = self._op.rng_fn(rng, *parameters, size)
        return self._forward([*values, np.asarray(drawn, self._dtype)], self._context)[0]
