"""The user's involution as a graph, with its Jacobian derived and its claims checked."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_rdim.backend.graph import Simplifier, is_float, prepare, static_size
from pymc_rdim.backend.program import Program
from pymc_rdim.errors import ModelError
from pymc_rdim.exact.kernels import involutive
from pymc_rdim.exact.target.space import Space
from pymc_rdim.involutions.auxiliary import Auxiliary
from pymc_rdim.involutions.jacobian import log_jacobian
from pymc_rdim.model.posterior import as_posterior
from pymc_rdim.model.target import Target
from pymc_rdim.numerics import Array
from pymc_rdim.search.probes import scatter

PROBES = 200  # States at which the user's claims are checked.
AT_START = 8  # Candidates at the initial point itself, each with another z.
SPREADS = 0.01, 1  # The range, in the prior's scale, of the probes near the start.
ROUNDINGS = 100  # A comparison allows for this many rounding errors.


@dataclass(frozen=True)
class MoveGraph:
    """A proposal, in terms of a target's symbols and those of z.

    Attributes
    ----------
    new_state : list of Variable
        One for each of the target's variables.
    log_correction : Variable
        log(q(z'|x') |det ∂T| / q(z|x)).
    reverses : Variable
        Whether T(T(x, z)) = (x, z) at this point.
    """

    z: list[Variable]
    z_space: Space
    new_state: list[Variable]
    log_correction: Variable
    reverses: Variable


def walk_move(target: Target) -> MoveGraph:
    """Return the random walk, for a z that is symmetric and already scaled."""
    state = [target.symbols[variable] for variable in target.variables]
    z = [pt.tensor(dtype="float64", shape=x.type.shape) for x in state]
    new_state = [involutive.random_walk(x, step)[0] for x, step in zip(state, z, strict=True)]
    # A step that overflows a narrow integer type could not be undone.
    narrow = [
        pt.eq(new.astype(x.dtype), new).all()
        for x, new in zip(state, new_state, strict=True)
        if x.dtype[0] != "f"
    ]
    space = Space(target.space.names, target.space.shapes, ("float64",) * len(z))
    new_state = [new.astype(x.dtype) for x, new in zip(state, new_state, strict=True)]
    return MoveGraph(
        z, space, new_state, pt.constant(0.0, dtype="float64"), pt.all([np.array(True), *narrow])
    )


class Involution:
    """Builds and checks the `MoveGraph` for a function of the user's."""

    def __init__(
        self, target: Target, involution: Callable[..., Any], auxiliary: Auxiliary, log_jac_det: Any
    ) -> None:
        self._target, self._auxiliary = target, auxiliary
        state = {variable.name: variable for variable in target.model.value_vars}
        self._old = [target.symbols[variable] for variable in target.variables] + auxiliary.symbols
        self._names = [*target.space.names, *auxiliary.space.names]
        self._others = [
            target.symbols[v] for v in target.model.value_vars if v not in target.variables
        ]
        self._new = self._typed(self._applied(involution, state))
        self._check_shapes()
        self._new = [
            pt.specify_shape(new, old.type.shape)
            for old, new in zip(self._old, self._new, strict=True)
        ]
        again = Simplifier(dict(zip(self._old, self._new, strict=True)))
        self._back = again(self._new)
        given = (
            log_jac_det(dict(state), _copy(auxiliary.argument))
            if callable(log_jac_det)
            else log_jac_det
        )
        self._given = None if given is None else self._prepared([pt.as_tensor(given).sum()])[0]
        self._derived = self._derive()
        (log_q,) = self._prepared([auxiliary.log_density])
        jacobian = self._derived if self._given is None else self._given
        self.move = MoveGraph(
            auxiliary.symbols,
            auxiliary.space,
            self._new[: len(target.variables)],
            involutive.log_correction(again([log_q])[0], log_q, jacobian),
            pt.all(
                [_close(*triple) for triple in zip(self._old, self._new, self._back, strict=True)]
            ),
        )
        self._check_values()

    def _prepared(self, graphs: Sequence[Variable]) -> list[Variable]:
        model = self._target.model
        if named := set(ancestors(graphs)) & set(model.basic_RVs):
            raise ModelError(
                f"The move uses the model's {sorted(v.name for v in named)}. Take values from the "
                f"state, whose keys are {[v.name for v in model.value_vars]}."
            )
        self._target.watch(graphs)
        return prepare(graphs, self._target.symbols)

    def _applied(self, involution: Callable[..., Any], state: dict[str, Variable]) -> list[Any]:
        """Call the user's function; return the new value of each variable, then of each z."""
        argument, own = self._auxiliary.argument, self._target.space.names
        try:
            result = involution(dict(state), _copy(argument))
        except KeyError as error:
            raise ModelError(
                f"The involution asked for {error}. The state's keys are {list(state)}."
            ) from error
        if not (
            isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Mapping)
        ):
            raise ModelError(
                "The involution must return (new_state, new_z), with new_state a dict."
            )
        new_state, new_z = result
        if foreign := [n for n, v in new_state.items() if n not in own and v is not state.get(n)]:
            raise ModelError(
                f"The involution sets {foreign}, but this step samples only {list(own)}."
            )
        if isinstance(argument, dict) != isinstance(new_z, Mapping) or (
            isinstance(argument, dict) and set(new_z) != set(argument)
        ):
            form = (
                f"a dict with keys {list(argument)}" if isinstance(argument, dict) else "one tensor"
            )
            raise ModelError(f"The involution must return new_z as it was given: {form}.")
        zs = [new_z[name] for name in argument] if isinstance(argument, dict) else [new_z]
        return [*(new_state.get(name, state[name]) for name in own), *zs]

    def _typed(self, values: list[Any]) -> list[Variable]:
        tensors = []
        for name, old, new in zip(self._names, self._old, map(pt.as_tensor, values), strict=True):
            # Integer widths come from PyTensor's own promotion, and mean nothing.
            if new.dtype != old.dtype and "float" in new.dtype + old.dtype:
                raise ModelError(
                    f"The involution changes the dtype of {name!r} from {old.dtype} to "
                    f"{new.dtype}, at {self._describe_start()} and everywhere else. Cast it back "
                    f"with .astype({old.dtype!r})."
                )
            tensors.append(new.astype(old.dtype))
        return self._prepared(tensors)

    def _describe_start(self) -> str:
        return self._target.space.describe(self._target.space.flatten(self._target.point))

    def _evaluate(self, graphs: Sequence[Variable], x: Array, z: Array) -> list[Array]:
        program = Program(self._old, graphs, self._target.evaluator, self._others)
        values = self._target.space.split(x) + self._auxiliary.space.split(z)
        return program(values, [self._target.point[other.name] for other in self._others])

    def _draw_z(self, x: Array) -> Array:
        rng, auxiliary, space = np.random.default_rng(0), self._auxiliary, self._target.space
        if not auxiliary.follows_state:
            return auxiliary.draw(rng, len(x))
        auxiliary.seed(rng)
        columns = list(zip(space.names, space.split(x), strict=True))
        points = (
            self._target.point | {name: value[i, ...] for name, value in columns}
            for i in range(len(x))
        )
        return np.array([auxiliary.draw_given(point) for point in points])

    def _check_shapes(self) -> None:
        shapes = [new.type.shape for new in self._new]
        if any(static_size(new) is None for new in self._new):
            x = self._target.space.flatten(self._target.point)[None]
            shapes = [value.shape[1:] for value in self._evaluate(self._new, x, self._draw_z(x))]
        for name, old, shape in zip(self._names, self._old, shapes, strict=True):
            if shape != old.type.shape:
                raise ModelError(
                    f"The involution changes the shape of {name!r} from {old.type.shape} to "
                    f"{shape}, at {self._describe_start()}. Keep every shape; to change "
                    "dimension, use an indicator."
                )

    def _derive(self) -> Variable | None:
        try:
            return log_jacobian(self._old, self._new)
        except (NotImplementedError, NullTypeGradError) as error:
            if self._given is None:
                raise ModelError(
                    f"The involution has no gradient ({error}). Pass log_jac_det=."
                ) from error
            return None

    def _probes(self) -> Array:
        """Return the start and other states that the prior allows; the likelihood is not called."""
        target, rng = self._target, np.random.default_rng(0)
        posterior = as_posterior(target)
        start, (low, high) = posterior.initial_point, np.log(SPREADS)
        spread = posterior.rough_prior.scale * np.exp(rng.uniform(low, high, (PROBES, 1)))
        near = start + spread * rng.standard_normal((PROBES, posterior.size))
        x = np.concatenate([np.tile(start, (AT_START, 1)), near, scatter(posterior, rng, PROBES)])
        allowed = target.prior_allows(x)
        allowed[0] = True
        return x[allowed][rng.permutation(allowed.sum())[:PROBES]]

    def _check_values(self) -> None:
        x = self._probes()
        z, move = self._draw_z(x), self.move
        jacobians = [graph for graph in (self._derived, self._given) if graph is not None]
        stays = pt.all(
            [pt.eq(old, new).all() for old, new in zip(self._old, self._new, strict=True)]
        )
        back = pt.concatenate([value.ravel().astype("float64") for value in self._back])
        reverses, stays, back, *logs = self._evaluate(
            [move.reverses, stays, back, *jacobians], x, z
        )
        spaces = self._target.space, self._auxiliary.space

        def at(rows: Array) -> str:
            return f"{spaces[0].describe(x[rows.argmax()])}, {spaces[1].describe(z[rows.argmax()])}"

        if self._derived is not None and np.isneginf(logs[0][~stays]).all() and not stays.all():
            raise ModelError(
                f"The involution's Jacobian is singular at {at(~stays)}, so the move cannot be "
                "undone. Return in new_z whatever the new state forgets."
            )
        if not (reverses & ~stays).any() and not reverses.all():
            returned = np.split(back[(~reverses).argmax()], [spaces[0].size])
            raise ModelError(
                f"The move is not an involution: from {at(~reverses)}, applying it twice gives "
                f"{spaces[0].describe(returned[0])}, {spaces[1].describe(returned[1])}. Return "
                "the z that undoes the move, such as -z."
            )
        if len(logs) == 2:
            tolerance = ROUNDINGS * np.sqrt(spaces[0].resolution) * (1 + np.abs(logs[0]))
            wrong = reverses & np.isfinite(logs[0]) & ~(np.abs(logs[1] - logs[0]) <= tolerance)
            if wrong.any():
                raise ModelError(
                    f"log_jac_det is {logs[1][wrong.argmax()]:.6g} at {at(wrong)}, but "
                    f"differentiating the involution gives {logs[0][wrong.argmax()]:.6g}. Correct "
                    "it, or leave it out."
                )


def _copy(argument: Any) -> Any:
    return dict(argument) if isinstance(argument, dict) else argument


def _close(old: Variable, new: Variable, back: Variable) -> Variable:
    """Compare up to rounding, which grows with the values that the round trip passed through."""
    if not is_float(old):
        return pt.eq(old, back).all()
    eps = float(np.finfo(old.dtype).eps)
    tolerance = np.sqrt(eps) * (abs(old) + abs(new)) + ROUNDINGS * eps
    return (abs(back - old) <= tolerance).all()
