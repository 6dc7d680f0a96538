"""The adaptive random walk, as an involutive move."""

from typing import Any, ClassVar

import numpy as np
import pymc as pm

from pymc_rdim.fit.random_walk import Steps, WalkStart, find_start
from pymc_rdim.involutions.involution import MoveGraph, walk_move
from pymc_rdim.model.posterior import as_posterior
from pymc_rdim.numerics import Array
from pymc_rdim.results import statistics
from pymc_rdim.runs.repeatability import check_repeatable
from pymc_rdim.steps.base import Point, Stats
from pymc_rdim.steps.involutive import BATCH, InvolutiveMH

TUNING_BATCH = 25


class InvolutiveRandomWalk(InvolutiveMH):
    """The random walk T(x, z) = (x + σz, −z).

    With no arguments it starts from the posterior's mode and curvature, adapts the scale and the
    full covariance while tuning, and then freezes them. Integers take symmetric integer steps.

    Parameters
    ----------
    vars : variable or list of variables, optional
        What the step samples. All free variables by default.
    scaling : float or array, optional
        A multiplier for the steps, or one for each coordinate.
    cov : array, optional
        A covariance over the transformed coordinates, in the model's order, or its diagonal.
        If either is given nothing adapts: σ is ``scaling`` (or 1) times a Cholesky factor of
        ``cov`` (or the identity).
    model : pymc.Model, optional
    rng : int or Generator, optional
        Seeds the search for the mode, which is repeatable without it.
    initial_point : dict, optional
        Values of the value variables, where the search starts.
    compile_kwargs : dict, optional
        Passed to ``pytensor.function``.
    blocked : bool, default True
        If false, each variable gets a step of its own.
    """

    name = "involutive_random_walk"
    _COLUMNS: ClassVar = InvolutiveMH._COLUMNS | {"involutive_scaling": ("Scale", ".2g")}

    def __init__(
        self,
        vars: Any = None,
        *,
        scaling: Any = None,
        cov: Any = None,
        model: pm.Model | None = None,
        rng: Any = None,
        initial_point: Point | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        blocked: bool = True,
    ) -> None:
        self._scaling, self._cov = scaling, cov
        self._adapts = scaling is None and cov is None
        self._configure(vars, model, rng, initial_point, compile_kwargs)

    def _describe(self) -> None:
        self._declare(statistics.INVOLUTIVE | {"involutive_scaling": float})
        is_known = self._walk.worth > 10 * self._target.space.size and not self._target.others
        self.default_tune_steps = 500 if is_known else InvolutiveMH.default_tune_steps

    def _move(self) -> MoveGraph:
        target = self._target
        if self._adapts:
            posterior = as_posterior(target)
            check_repeatable(target, posterior, posterior.initial_point[None])
            self._walk = find_start(posterior, np.random.default_rng(self._fit_seed))
        else:
            factor = _fixed_factor(self._scaling, self._cov, target.space.size)
            self._walk = WalkStart(factor, 0.0, None, np.empty((0, len(factor))), np.empty(0))
        return walk_move(target)

    def _typical(self, move: MoveGraph) -> Array:
        return self._walk.x if len(self._walk.x) else super()._typical(move)

    def _seed(self) -> None:
        fixed = float(self._scaling) if np.ndim(self._scaling) == 0 and self._scaling else 1.0
        self._steps = Steps(
            self._walk, self._target.space.is_integer, None if self._adapts else fixed
        )
        self._states: list[Array] = []
        self._acceptance, self._is_first = 0.0, self._in_sample

    def _start(self, point: Point) -> None:
        # A start that is not finite is no obstacle when there is a mode to start from.
        super()._start(self._target.point if len(self._walk.x) else point)

    def _draw_batch(self) -> Array:
        if not (self._adapts and self.tune):
            return self._steps.draw(self.rng, BATCH)
        if self._states:
            self._steps.adapt(np.array(self._states), self._acceptance / len(self._states))
            self._states, self._acceptance = [], 0.0
        return self._steps.draw(self.rng, TUNING_BATCH)

    def _advance(self, point: Point, moved: bool) -> tuple[Point | None, Stats]:
        jump = self._leave_start(point) if self._is_first else None
        values, stats = super()._advance(point | jump if jump else point, moved)
        if values is not None and self._target.space.angles:
            self._x = self._target.space.wrapped(self._x, self._walk.angle_centre)
            values = self._values()
        if self._adapts and self.tune:
            self._states.append(self._x)
            self._acceptance += stats["involutive_acceptance_probability"]
        stats["involutive_scaling"] = self._steps.scaling
        return values or jump, stats

    def _leave_start(self, point: Point) -> Point | None:
        """Return a typical point to start from, unless the given start is one."""
        self._is_first, walk, target = False, self._walk, self._target
        if not len(walk.x):
            return None
        self._refresh(point | {v.name: target.point[v.name] for v in target.others})
        if self._logp > walk.logp.min() - (2 if self.tune else 50):
            return None
        values = target.space.split(walk.x[self.rng.integers(len(walk.x), size=1)])
        return {name: value[0, ...] for name, value in zip(self._names, values, strict=True)}


def _fixed_factor(scaling: Any, cov: Any, size: int) -> Array:
    """Return σ, less any scalar ``scaling``."""
    scales = np.asarray(1.0 if scaling is None else scaling, dtype=float)
    if scales.shape not in ((), (size,)) or not np.all(np.isfinite(scales) & (scales > 0)):
        raise ValueError(f"scaling must be one positive number or {size} of them, not {scaling!r}.")
    matrix = np.atleast_1d(np.asarray(np.ones(size) if cov is None else cov, dtype=float))
    matrix = np.diag(matrix) if matrix.ndim == 1 else matrix
    if matrix.shape != (size, size):
        raise ValueError(
            f"cov has shape {np.shape(cov)}; the step's {size} coordinates need ({size}, {size})."
        )
    spreads = np.sqrt(np.abs(np.diag(matrix)))
    try:
        if not np.all(np.abs(matrix - matrix.T) <= 1e-5 * np.outer(spreads, spreads)):
            raise np.linalg.LinAlgError
        factor = np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise ValueError("cov must be finite, symmetric and positive definite.") from None
    return scales[:, None] * factor if scales.ndim else factor
