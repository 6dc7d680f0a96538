"""Integrating the groups out of a hierarchy, and describing them given φ."""

from collections.abc import Callable

import numpy as np

from pymc_rdim.envelopes.features import Regression
from pymc_rdim.envelopes.grouped import Classes, Effects
from pymc_rdim.envelopes.shapes import LOG_STRETCH, NODES, Shapes
from pymc_rdim.fitting.groups import Groups
from pymc_rdim.numerics import Array, Rng, log_sum_exp

SPACING = 1.2  # Standard deviations between the points of a difference; wide, to see skew.

# Fits targets of shape (..., row), with a precision for each row.
Regress = Callable[[Array, Array | float], Regression]


def _in_blocks(
    function: Callable[[Array], tuple[Array, ...]], shared: Array, size: int
) -> list[Array]:
    step = max(1, 2**15 // size)
    results = [function(shared[i : i + step]) for i in range(0, len(shared), step)]
    return [np.concatenate(column) for column in zip(*results, strict=True)]


class Enumerator:
    """Sums over the levels of one bounded integer in each group."""

    roughness = 0.0

    def __init__(self, groups: Groups) -> None:
        self.groups, reference, first = groups, groups.problem.reference, groups.members[0, 0]
        self._lowest = int(np.ceil(reference.centre[first] - reference.scale[first]))
        self.evaluations = round(2 * reference.scale[first])

    def _terms(self, shared: Array) -> tuple[Array]:
        shape = (len(shared), self.groups.members.size, 1)
        levels = (np.full(shape, self._lowest + level) for level in range(self.evaluations))
        return (np.stack([self.groups.terms(shared, level) for level in levels], axis=1),)

    def log_marginal(self, shared: Array) -> Array:
        """Return the log density of each row of φ."""
        (terms,) = _in_blocks(self._terms, shared, self.groups.members.size)
        return log_sum_exp(terms[..., :-1], axis=1).sum(axis=1) + terms[:, 0, -1]

    def conditional(
        self, design: Array, centre: Array, regress: Regress, rng: Rng
    ) -> Classes | None:
        """Return the groups' density given φ, or None if their range changes with φ."""
        groups = self.groups
        (terms,) = _in_blocks(self._terms, design, groups.members.size)
        x = np.empty((len(design), groups.problem.size))
        x[:, groups.shared], x[:, groups.members[0]] = (
            design,
            self._lowest + terms[..., :-1].argmax(axis=1),
        )
        for outside in (self._lowest - 1, self._lowest + self.evaluations):
            moved = x.copy()
            moved[np.arange(len(x)), rng.choice(groups.members[0], len(x))] = outside
            if np.isfinite(groups.problem.log_density(moved)).any():
                return None
        # Log odds are smooth in φ, as probabilities are not.
        typical = groups.members.size, np.median(terms[..., :-1], axis=0).argmax(axis=0)
        logits = terms[..., :-1] - terms[:, typical[1], np.arange(typical[0])][:, None]
        logits = np.where(np.isfinite(logits), logits, -100.0)
        return Classes(self._lowest, self.evaluations, regress(np.moveaxis(logits, 0, -1), 1.0))


class NormalMatcher:
    """Matches a normal to every continuous group by Newton's method, for many φ at once."""

    def __init__(self, groups: Groups, start: Array) -> None:
        self.groups, members = groups, groups.members.T
        self._effects = members.shape[1]
        # Where Newton's method stops depends on where it started.
        self.roughness = min(0.02, 2e-4 * len(members))
        self.evaluations = 12 * self._effects
        # Newton's method starts from the solution at the best φ so far.
        self._best, self._centre = -np.inf, start[members]
        self._frame = (
            0.3 * groups.problem.reference.scale[members][..., None] * np.eye(self._effects)
        )

    def _solve(self, shared: Array) -> tuple[Array, Array, Array]:
        centre, frame, log_masses = self._newton(shared, self._centre, self._frame)
        logps = np.fmax(log_masses.sum(axis=1), -np.inf)
        if logps.max() > self._best:
            best = logps.argmax()
            self._best, self._centre, self._frame = logps[best], centre[best], frame[best]
        return centre, frame, log_masses

    def log_marginal(self, shared: Array) -> Array:
        """Return the approximate log density of each row of φ."""
        return _in_blocks(
            lambda rows: (self._solve(rows)[2].sum(axis=1),), shared, self.groups.members.size
        )[0]

    def conditional(
        self, design: Array, centre: Array, regress: Regress, rng: Rng
    ) -> Effects | None:
        """Return the groups' density given φ, or None if some group has several modes."""
        self._best = -np.inf
        typical = self._solve(centre[None])
        if not self._is_unimodal(centre, *typical, rng):
            return None
        locations, frames, log_masses = _in_blocks(self._solve, design, self.groups.members.size)
        solved, diagonal = np.isfinite(log_masses).all(axis=1), np.einsum("rgaa->agr", frames)
        lower = np.tril_indices(self._effects, -1)
        return Effects(
            self._effects,
            self._locations(regress, locations.T, diagonal, solved),
            regress(np.log(diagonal), solved),
            regress(frames[:, :, lower[0], lower[1]].T / diagonal[lower[0]], solved),
            self._shapes(centre, *typical[:2]),
        )

    def _locations(
        self, regress: Regress, found: Array, scales: Array, solved: Array
    ) -> Regression:
        """Regress the modes on φ. Groups shrink alike, so one precision for each φ serves all."""
        return regress(found, solved * np.exp(-2 * np.log(scales).mean(axis=(0, 1))))

    def _is_unimodal(
        self, shared: Array, found: Array, frame: Array, masses: Array, rng: Rng
    ) -> bool:
        """Restart every group from dispersed points, and see whether any finds other mass."""
        members, reference = self.groups.members.T, self.groups.problem.reference
        starts = reference.centre[members] + reference.scale[members] * rng.normal(
            size=(8, *members.shape)
        )
        starts[0] = 2 * reference.centre[members] - found[0]
        others, _, other_masses = self._newton(np.tile(shared, (8, 1)), starts, frame)
        distance = np.abs(np.linalg.solve(frame, (others - found)[..., None])).max(axis=(2, 3))
        rival = (distance > 4) & (other_masses[:, :-1] > masses[:, :-1] - 7)
        return bool(np.isfinite(masses).all() and not rival.any())

    def _shapes(self, shared: Array, found: Array, frame: Array) -> Shapes:
        """Tabulate each effect's conditional density along its axis."""
        rows = np.tile(shared, (len(NODES), 1))
        lines = (found + NODES[:, None, None] * frame[..., a] for a in range(self._effects))
        tables = [self.groups.terms(rows, line)[:, :-1].T + LOG_STRETCH for line in lines]
        return Shapes.with_floor(np.concatenate(tables), 0.02 / self.groups.members.size)

    def _newton(self, shared: Array, centre: Array, frame: Array) -> tuple[Array, Array, Array]:
        """Return each group's centre and frame for each row of φ, and the log of its mass.

        Parameters
        ----------
        centre, frame : arrays that broadcast to (row, group, effect) and (..., effect, effect)
            Where Newton's method starts. Frames are lower Cholesky factors.

        Returns
        -------
        centre, frame, log_masses
            The last has shape (row, group + 1), and ends with φ's own term.
        """
        effects, groups = self.groups.members.shape
        shape = (len(shared), groups, effects)
        centre = np.array(np.broadcast_to(centre, shape))
        frame = np.array(np.broadcast_to(frame, (*shape, effects)))
        log_masses = np.full((len(shared), groups + 1), -np.inf)
        left, right = np.triu_indices(effects, 1)
        unit = np.eye(effects)
        stencil = SPACING * np.vstack([np.zeros(effects), unit, -unit, unit[left] + unit[right]])
        rows = np.arange(len(shared))
        for sweep in range(50):
            points = centre[rows] + np.einsum("rgab,sb->srga", frame[rows], stencil)
            terms = self.groups.terms(
                np.tile(shared[rows], (len(stencil), 1)), np.concatenate(points)
            )
            terms = terms.reshape(len(stencil), len(rows), -1)
            logp = terms[0, :, :-1]
            rises = np.moveaxis(
                np.nan_to_num(terms[1:, :, :-1] - logp, nan=0).clip(-1e8, 1e8), 0, -1
            )
            up, down, corners = np.split(rises, [effects, 2 * effects], axis=-1)
            precision = -(up + down)[..., None] * unit
            cross = up[..., left] + up[..., right] - corners
            precision[..., left, right] = precision[..., right, left] = cross
            change = _inverse_root(precision / SPACING**2)
            slope = np.einsum("rgab,rga->rgb", change, (up - down) / (2 * SPACING))
            frame[rows] = np.einsum("rgab,rgbc->rgac", frame[rows], change)
            # Steps start cautious, for terms that grow exponentially, and lengthen.
            step = slope.clip(-4 * 2.0**sweep, 4 * 2.0**sweep)
            centre[rows] += np.einsum("rgab,rgb->rga", frame[rows], step)
            log_volume = np.log(np.einsum("rgaa->rga", frame[rows])).sum(axis=-1)
            log_masses[rows, :-1] = logp + (slope**2).sum(axis=-1) / 2 + log_volume
            log_masses[rows, -1] = terms[0, :, -1]
            unsettled = np.maximum(np.abs(slope), np.abs(np.einsum("rgaa->rga", change) - 1))
            rows = rows[
                (unsettled.max(axis=(1, 2)) > min(0.01, 2 / groups))
                & np.isfinite(terms[0]).all(axis=1)
            ]
            if not rows.size:
                break
        log_masses[rows] = np.where(unsettled.max() > 1, -np.inf, log_masses[rows])
        log_masses[:, :-1] += effects / 2 * np.log(2 * np.pi)
        return centre, frame, log_masses


def _inverse_root(precision: Array) -> Array:
    """Return lower M with M Mᵀ = precision⁻¹, by Gram-Schmidt, bounded if that is indefinite."""
    size = precision.shape[-1]
    root = np.zeros_like(precision)
    for j in reversed(range(size)):
        column = root[..., j]
        column[..., j] = 1
        for later in range(j + 1, size):
            overlap = (root[..., later] * precision[..., j]).sum(axis=-1).clip(-30, 30)
            column -= overlap[..., None] * root[..., later]
        length = np.einsum("...a,...ab,...b->...", column, precision, column)
        column /= np.sqrt(np.abs(length).clip(1e-2, 1e2))[..., None]
    return root
