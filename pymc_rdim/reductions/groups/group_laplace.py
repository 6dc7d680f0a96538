"""Matching a normal to each group of a hierarchy, to integrate it out and to describe it."""

from collections.abc import Callable

import numpy as np

from pymc_rdim.densities.basis.features import Regression
from pymc_rdim.densities.basis.shapes import LOG_STRETCH, NODES, Shapes
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.groups.density import Effects
from pymc_rdim.reductions.groups.terms import Groups

SPACING = 1.2  # Standard deviations between the points of a difference; wide, to see skew.
FINE_SPACING, WALL = 0.02, 2.5  # A wall drops this many times as far as the parabola does.
MAX_SWEEPS, MAX_FALL = 50, 20.0

# Fits targets of shape (..., row), with a precision for each row.
Regress = Callable[[Array, Array | float], Regression]


def _in_blocks(
    function: Callable[[Array], tuple[Array, ...]], phi: Array, size: int
) -> list[Array]:
    step = max(1, 2**15 // size)
    results = [function(phi[i : i + step]) for i in range(0, len(phi), step)]
    return [np.concatenate(column) for column in zip(*results, strict=True)]


class GroupLaplace:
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
            0.3 * groups.posterior.rough_prior.scale[members][..., None] * np.eye(self._effects)
        )

        self._spacing = np.full(len(members), FINE_SPACING)
        self._spacing = self._widest_spacing(start[None, groups.hyperparameters])

    def _widest_spacing(self, phi: Array) -> Array:
        """Return a spacing for each group that keeps its differences off any steep wall."""
        (centre,), (frame,), _ = self._newton(phi, self._centre, self._frame)
        spacings = SPACING / 2.0 ** np.arange(6)
        steps = np.einsum("s,k,gab->skbga", spacings, [1, -1], frame).reshape(-1, *centre.shape)
        logp = self.groups.terms(
            phi.repeat(len(steps) + 1, 0), centre + np.r_[0 * steps[:1], steps]
        )
        drops = (logp[0] - logp[1:])[:, :-1].reshape(len(spacings), -1, len(centre)).max(axis=1)
        is_walled = ~(drops < WALL * spacings[:, None] ** 2 / 2)
        return np.r_[spacings, FINE_SPACING][is_walled.cumprod(axis=0).sum(axis=0)]

    def _solve(self, phi: Array) -> tuple[Array, Array, Array]:
        centre, frame, log_masses = self._newton(phi, self._centre, self._frame)
        logps = np.fmax(log_masses.sum(axis=1), -np.inf)
        if logps.max() > self._best:
            best = logps.argmax()
            self._best, self._centre, self._frame = logps[best], centre[best], frame[best]
        return centre, frame, log_masses

    def log_marginal(self, phi: Array) -> Array:
        """Return the approximate log density of each row of φ."""
        return _in_blocks(
            lambda rows: (self._solve(rows)[2].sum(axis=1),), phi, self.groups.members.size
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
            # Groups shrink alike, so one precision for each φ serves all.
            regress(locations.T, solved * np.exp(-2 * np.log(diagonal).mean(axis=(0, 1)))),
            regress(np.log(diagonal), solved),
            regress(frames[:, :, lower[0], lower[1]].T / diagonal[lower[0]], solved),
            self._shapes(centre, *typical[:2]),
        )

    def _is_unimodal(self, phi: Array, found: Array, frame: Array, masses: Array, rng: Rng) -> bool:
        """Restart every group from dispersed points, and see whether any finds other mass."""
        members, rough_prior = self.groups.members.T, self.groups.posterior.rough_prior
        starts = rough_prior.centre[members] + rough_prior.scale[members] * rng.normal(
            size=(8, *members.shape)
        )
        starts[0] = 2 * rough_prior.centre[members] - found[0]
        others, _, other_masses = self._newton(np.tile(phi, (8, 1)), starts, frame)
        distance = np.abs(np.linalg.solve(frame, (others - found)[..., None])).max(axis=(2, 3))
        rival = (distance > 4) & (other_masses[:, :-1] > masses[:, :-1] - 7)
        return bool(np.isfinite(masses).all() and not rival.any())

    def _shapes(self, phi: Array, found: Array, frame: Array) -> Shapes:
        """Tabulate each effect's conditional density along its axis."""
        rows = np.tile(phi, (len(NODES), 1))
        lines = (found + NODES[:, None, None] * frame[..., a] for a in range(self._effects))
        tables = [self.groups.terms(rows, line)[:, :-1].T + LOG_STRETCH for line in lines]
        return Shapes.with_floor(np.concatenate(tables), 0.02 / self.groups.members.size)

    def _newton(self, phi: Array, centre: Array, frame: Array) -> tuple[Array, Array, Array]:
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
        shape = (len(phi), groups, effects)
        centre = np.array(np.broadcast_to(centre, shape))
        frame = np.array(np.broadcast_to(frame, (*shape, effects)))
        log_masses = np.full((len(phi), groups + 1), -np.inf)
        left, right = np.triu_indices(effects, 1)
        unit = np.eye(effects)
        stencil = np.vstack([np.zeros(effects), unit, -unit, unit[left] + unit[right]])
        rows, spacing = np.arange(len(phi)), self._spacing[:, None]
        last_centre, last_logp = centre.copy(), np.full(shape[:2], -np.inf)
        for sweep in range(MAX_SWEEPS):
            points = centre[rows] + spacing * np.einsum("rgab,sb->srga", frame[rows], stencil)
            terms = self.groups.terms(np.tile(phi[rows], (len(stencil), 1)), np.concatenate(points))
            terms = terms.reshape(len(stencil), len(rows), -1)
            logp = terms[0, :, :-1]
            slope, change = _parabola(
                np.moveaxis(terms[1:, :, :-1] - logp, 0, -1), effects, spacing
            )
            move = np.concatenate([slope, np.log(np.einsum("rgaa->rga", change))], axis=-1)
            if sweep > MAX_SWEEPS / 4:
                # What has not settled by now is swinging to and fro.
                slope, change = slope / 2, (unit + change) / 2
            # Steps start cautious, for terms that grow exponentially, and lengthen.
            step = np.einsum("rgab,rgb->rga", change, slope.clip(-4 * 2.0**sweep, 4 * 2.0**sweep))
            ahead = centre[rows] + np.einsum("rgab,rgb->rga", frame[rows], step)
            # A group that has leapt over a wall goes most of the way back.
            fell = (logp < last_logp[rows] - MAX_FALL)[..., None]
            last_centre[rows] = np.where(fell, last_centre[rows], centre[rows])
            last_logp[rows] = np.where(fell[..., 0], last_logp[rows], logp)
            centre[rows] = np.where(fell, 0.7 * last_centre[rows] + 0.3 * centre[rows], ahead)
            change = np.where(fell[..., None], unit / 2, change)
            frame[rows] = np.einsum("rgab,rgbc->rgac", frame[rows], change)
            log_volume = np.log(np.einsum("rgaa->rga", frame[rows])).sum(axis=-1)
            log_masses[rows, :-1] = logp + np.minimum((slope**2).sum(axis=-1) / 2, 1) + log_volume
            log_masses[rows, -1] = terms[0, :, -1]
            unsettled = np.where(fell, np.inf, np.abs(move)).max(axis=(1, 2))
            is_alive = np.isfinite(last_logp[rows]).all(axis=1) & np.isfinite(terms[0, :, -1])
            goes_on = (unsettled > min(0.01, 2 / groups)) & is_alive
            rows = rows[goes_on]
            if not rows.size:
                break
        log_masses[:, :-1] += effects / 2 * np.log(2 * np.pi)
        return centre, frame, log_masses


def _parabola(rises: Array, effects: int, spacing: Array) -> tuple[Array, Array]:
    """Fit the stencil's rises; return Newton's step in the new frame, and that frame in the old."""
    rises = np.nan_to_num(rises, nan=0).clip(-1e8, 1e8)
    up, down, corners = np.split(rises, [effects, 2 * effects], axis=-1)
    # Scaling all rises leaves the step as it is, and keeps the frame from shrinking too fast.
    scale = 1 / np.maximum(np.abs(up + down).max(axis=-1, keepdims=True) / (70 * spacing**2), 1)
    up, down, corners = scale * up, scale * down, scale * corners
    left, right = np.triu_indices(effects, 1)
    precision = -(up + down)[..., None] * np.eye(effects)
    precision[..., left, right] = precision[..., right, left] = (
        up[..., left] + up[..., right] - corners
    )
    change = _inverse_root(precision / spacing[..., None] ** 2)
    return np.einsum("rgab,rga->rgb", change, (up - down) / (2 * spacing)), change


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
