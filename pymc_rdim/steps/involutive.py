"""Metropolis-Hastings as an involution on an expanded space."""

from collections import deque
from collections.abc import Callable, Iterator
from math import exp, inf
from typing import Any, ClassVar

import numpy as np
import pymc as pm

from pymc_rdim.errors import ModelError
from pymc_rdim.exact.kernels import involutive
from pymc_rdim.involutions.auxiliary import Auxiliary
from pymc_rdim.involutions.compiled_move import LOG_DENSITY, NEW_STATE, CompiledMove
from pymc_rdim.involutions.involution import Involution, MoveGraph
from pymc_rdim.model.crosscheck import FIRST_CHECK
from pymc_rdim.model.noise import refuse_step
from pymc_rdim.numerics import Array
from pymc_rdim.results import statistics
from pymc_rdim.results.problems import involutive_problems
from pymc_rdim.runs.fitted import numerics
from pymc_rdim.steps.base import Point, Stats, Step, scalar_statistics

BATCH = 1024  # Auxiliary draws that are made at once.
REMEMBERED = 32  # The latest states, which the crosscheck chooses from.


class InvolutiveMH(Step):
    """Any Metropolis-Hastings move, written as an involution.

    The step draws z from ``auxiliary``, sets (x', z') = T(x, z), and accepts with probability
    min(1, π(x') q(z'|x') |det ∂T| / (π(x) q(z|x))).

    Parameters
    ----------
    vars : variable or list of variables, optional
        What the step samples. All free variables by default.
    involution : callable
        ``involution(state, z)`` returns ``(new_state, new_z)`` in PyTensor. ``state`` is a dict
        keyed by value-variable names, such as ``"sigma_log__"``; a key left out of ``new_state`` is
        unchanged. Applied twice, it must return its arguments. A map that never does is refused,
        and a move at which it does not is rejected.
    auxiliary : distribution, dict or callable
        A ``.dist()``, a dict of them, or a function of ``state`` that returns either.
    log_jac_det : callable or float, optional
        ``log_jac_det(state, z)`` is log|det ∂T|. By default it is derived by automatic
        differentiation, against which a given one is checked.
    model : pymc.Model, optional
    rng : int or Generator, optional
    initial_point : dict, optional
        Values of the value variables, around which the involution is checked.
    compile_kwargs : dict, optional
        Passed to ``pytensor.function``.
    blocked : bool, default True

    Examples
    --------
    >>> def scale(state, z):
    ...     return {"x": state["x"] * pt.exp(z)}, -z
    >>> step = InvolutiveMH([x], involution=scale, auxiliary=pm.Normal.dist())
    """

    name = "involutive_mh"
    default_tune_steps = 1000
    stats_dtypes_shapes = scalar_statistics(statistics.INVOLUTIVE)
    _COLUMNS: ClassVar = {"involutive_accepted": ("Accept", ".0%")}
    _WATCHED = ("involutive_accepted", "involutive_irreversible", "involutive_nan")

    def __init__(
        self,
        vars: Any = None,
        *,
        involution: Callable[..., Any],
        auxiliary: Any,
        log_jac_det: Any = None,
        model: pm.Model | None = None,
        rng: Any = None,
        initial_point: Point | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        blocked: bool = True,
    ) -> None:
        self._given = involution, auxiliary, log_jac_det
        self._configure(vars, model, rng, initial_point, compile_kwargs)

    def _describe(self) -> None:
        self._declare(statistics.INVOLUTIVE)

    def _build(self) -> None:
        target = self._target = self._new_target()
        refuse_step(target.noisy, "an involutive step")
        with numerics(target):
            self._move_graph = target.crosscheck.around(self._move, self._typical)
            self._link()
        space = target.space
        self._layout = list(zip(space.names, space.slices, space.shapes, space.dtypes, strict=True))

    def _link(self) -> None:
        self._compiled_move = CompiledMove(self._target, self._move_graph)
        self._fault = self._target.fault

    def _typical(self, move: MoveGraph) -> Array:
        """Return rows at which to check the density before any draw is made."""
        return self._target.crosscheck.near_start()

    def _move(self) -> MoveGraph:
        involution, auxiliary, log_jac_det = self._given
        self._auxiliary = Auxiliary(self._target, auxiliary)
        return Involution(self._target, involution, self._auxiliary, log_jac_det).move

    def _start(self, point: Point) -> None:
        self._queue: Iterator[tuple[Array | None, float]] = iter(())
        self._others: list[Array] = []
        self._others_held = b""
        self._visited: deque[Array] = deque(maxlen=REMEMBERED)
        self._draws, self._next_check = 0, FIRST_CHECK
        if not np.isfinite(x := self._target.space.flatten(point)).all():
            raise ModelError(
                f"The starting value of {self._target.space.owners(~np.isfinite(x))} is not "
                "finite. Give it an initval inside its support."
            )
        self._seed()

    def _seed(self) -> None:
        self._auxiliary.seed(self.rng)

    def _draw_batch(self) -> Any:
        """Return auxiliary draws in rows, or Nones if each must wait for its state."""
        if self._auxiliary.follows_state:
            return [None] * BATCH
        return self._auxiliary.draw(self.rng, BATCH)

    def _refresh(self, point: Point) -> None:
        target = self._target
        self._x = target.space.flatten(point)
        self._others = [np.array(point[v.name], dtype=v.dtype) for v in self._compiled_move.others]
        target.context = [np.array(point[v.name], dtype=v.dtype) for v in target.others]
        with np.errstate(all="ignore"):
            self._logp = float(np.fmax(target.log_density(self._x[None])[0], -np.inf))

    def _advance(self, point: Point, moved: bool) -> tuple[Point | None, Stats]:
        self._draws += 1
        if self._draws == self._next_check:
            self._check()
        if self._fault != self._target.fault:
            self._link()
            moved = True
        if self._others_have_moved(point) or moved:
            self._refresh(point)
        z, log_uniform = self._next_draws()
        result = self._compiled_move(
            self._x, self._auxiliary.draw_given(point) if z is None else z, self._others
        )
        logp, correction, reverses = result[LOG_DENSITY:].tolist()
        accepted, log_ratio = involutive.transition(self._logp, logp, correction, log_uniform)
        if not reverses or not logp < inf or log_ratio != log_ratio or correction == inf:
            accepted, log_ratio = False, -inf
        stats = {
            "involutive_accepted": accepted,
            "involutive_acceptance_probability": exp(log_ratio) if log_ratio < 0 else 1.0,
            "involutive_irreversible": not reverses,
            "involutive_nan": logp != logp,
        }
        if not accepted:
            if reverses and correction > -inf and not logp > -inf:
                self._target.crosscheck.note(result[None, NEW_STATE])
            return None, stats
        self._x, self._logp = result[NEW_STATE], logp
        self._visited.append(self._x)
        return self._values(), stats

    def _others_have_moved(self, point: Point) -> bool:
        if not (others := self._compiled_move.others):
            return False
        before = self._others_held
        self._others_held = b"".join([np.asarray(point[v.name]).tobytes() for v in others])
        return self._others_held != before

    def _next_draws(self) -> tuple[Array | None, float]:
        """Return z, unless it must wait for its state, and the log of a uniform draw."""
        if (drawn := next(self._queue, None)) is not None:
            return drawn
        batch = self._draw_batch()
        log_uniforms = -self.rng.standard_exponential(len(batch))
        self._queue = zip(batch, log_uniforms.tolist(), strict=True)
        return next(self._queue)

    def _check(self) -> None:
        """Show the crosscheck where the chain has been, ever more rarely."""
        crosscheck = self._target.crosscheck
        self._next_check = crosscheck.next_after(self._next_check)
        crosscheck.check(np.array([*self._visited, self._x]), self._logp)

    def _values(self) -> Point:
        x = self._x
        return {
            name: x[where].astype(dtype).reshape(shape)
            for name, where, shape, dtype in self._layout
        }

    def _problems(self, stats: statistics.Statistics) -> dict[str, str]:
        if self._logp == -inf:
            raise ModelError(
                f"The chain found no positive density near {self._target.space.describe(self._x)}. "
                "Give initvals where the density is positive."
            )
        return involutive_problems(stats)
