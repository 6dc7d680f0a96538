"""Ways to write a part that change neither its posterior nor its evidence.

A part asks a `Speller` for each of its quantities. The speller declares some variable from which
the quantity follows one to one, with the prior that this implies, and returns the quantity.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt

import pymc_rdim

MOST_DECADES = 3  # Of a change of units.
TIES = {"tanh": pt.tanh, "sine": pt.sin, "arcsinh": pt.arcsinh, "bump": lambda z: 2 / (1 + z**2)}


@dataclass(frozen=True)
class Form:
    """The location and scale to declare, and the maps to the quantity and back."""

    loc: object
    scale: object
    to_quantity: Callable = lambda variable: variable
    to_variable: Callable = lambda quantity: quantity

    def changed(self, forward, backward, **parameters):
        """Return the form that declares forward(v), where this one declares v."""
        return replace(
            self,
            to_quantity=lambda variable: self.to_quantity(backward(variable)),
            to_variable=lambda quantity: forward(self.to_variable(quantity)),
            **parameters,
        )


def non_centred(form):
    loc, scale = form.loc, form.scale
    return form.changed(lambda v: (v - loc) / scale, lambda z: loc + scale * z, loc=0, scale=1)


def shifted(form, shift):
    return form.changed(lambda v: v + shift, lambda v: v - shift, loc=form.loc + shift)


def rescaled(form, unit):
    loc, scale = form.loc * unit, form.scale * unit
    return form.changed(lambda v: v * unit, lambda v: v / unit, loc=loc, scale=scale)


def reordered(form, order):
    """Permute a vector whose entries share one location and one scale."""
    return form.changed(lambda v: v[order], lambda v: v[np.argsort(order)])


def cumulated(form):
    """Declare the steps of a walk."""
    return form.changed(lambda walk: pt.concatenate([walk[:1], walk[1:] - walk[:-1]]), pt.cumsum)


def hidden(tensor, is_vectorized):
    """Pass a tensor through Python, which hides its gradient and its structure."""
    shape = tensor.type.shape
    known = {} if None in shape else {"shape": shape}
    return pymc_rdim.black_box(np.array, tensor, vectorized=is_vectorized, **known)


def tie(function, quantity, draws, height):
    """Return a function of a quantity's first entry that varies by about this height."""
    entry = draws.reshape(len(draws), -1)[:, 0]
    spread = float(entry.std()) or 1.0
    return height * TIES[function]((quantity.flatten()[0] - float(entry.mean())) / spread)


@dataclass(frozen=True)
class Declared:
    variable: pt.TensorVariable
    form: Form

    @property
    def quantity(self):
        return self.form.to_quantity(self.variable)


class Speller:
    """Writes one part into the model in context, with those of the respellings that it admits."""

    RESPELLINGS = ("non-centred", "rescaled", "reordered", "black box")

    def __init__(self, prefix, respellings, rng, shift=None):
        self.prefix, self.respellings, self.rng, self.shift = prefix, respellings, rng, shift
        self.unit = float(10 ** rng.uniform(-MOST_DECADES, MOST_DECADES))
        self.declared, self.applied = {}, set()

    def real(self, name, loc, scale, size=None, family=pm.Normal):
        """Return a quantity from a location-scale family. The first one takes the shift."""
        form = Form(loc, scale)
        if self._applies("non-centred"):
            form = non_centred(form)
        if self.shift is not None:
            form, self.shift = shifted(form, self.shift), None
        if self._applies("rescaled"):
            form = rescaled(form, self.unit)
        if (size or 1) > 1 and self._applies("reordered"):
            form = reordered(form, self.rng.permutation(size))
        shape = () if size is None else (int(size),)
        return self._declare(name, form, family, form.loc, form.scale, shape=shape)

    def positive(self, name, family, scale):
        form = Form(0, scale)
        if self._applies("rescaled"):
            form = rescaled(form, self.unit)
        return self._declare(name, form, family, form.scale)

    def walk(self, name, step, size):
        form, shape = Form(0, step), (int(size),)
        if self._applies("non-centred"):
            return self._declare(name, non_centred(cumulated(form)), pm.Normal, shape=shape)
        first = pm.Normal.dist(0, step)
        return self._declare(
            name, form, pm.GaussianRandomWalk, 0, step, init_dist=first, shape=shape
        )

    def plain(self, name, family, *parameters, **options):
        """Return a quantity that has one spelling."""
        return self._declare(name, Form(None, None), family, *parameters, **options)

    def predictor(self, tensor):
        """Return a tensor that the likelihood reads."""
        return hidden(tensor, self.rng.random() < 0.5) if self._applies("black box") else tensor

    def observe(self, family, y, predictor, *parameters):
        family(f"{self.prefix}_y", self.predictor(predictor), *parameters, observed=y)

    def potential(self, term):
        pm.Potential(f"{self.prefix}_potential", term)

    def _applies(self, respelling):
        if respelling in self.respellings:
            self.applied.add(respelling)
        return respelling in self.respellings

    def _declare(self, name, form, family, *parameters, **options):
        variable = family(f"{self.prefix}_{name}", *parameters, **options)
        self.declared[name] = Declared(variable, form)
        return self.declared[name].quantity
