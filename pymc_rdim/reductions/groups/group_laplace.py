"""Matching a normal to each group of a hierarchy, to integrate it out and to describe it.

Given the hyperparameters φ, a group's term f(θ) has its summit at m, where F Fᵀ = (−∇² f)⁻¹. Then

    log ∫ exp f(θ) dθ ≈ f(m) + log |F| + (d / 2) log 2π

(Tierney and Kadane, 1986), and the sum over groups gives the marginal density of φ. One evaluation
of the model gives every group's term, so Newton's method runs on all the groups at once.
"""

from collections.abc import Callable

import numpy as np

from pymc_rdim.densities.basis.features import Regression
from pymc_rdim.densities.basis.shapes import LOG_STRETCH, NODES, Shapes
from pymc_rdim.numerics import Array, Rng, in_blocks, row_blocks
from pymc_rdim.reductions.groups.density import Effects
from pymc_rdim.reductions.groups.terms import Groups
from pymc_rdim.search.peaks.stencil import Rises, stencil

SPACING = 1.2  # Standard deviations between the points of a difference; wide, to see skew.
SPACINGS = SPACING / 2.0 ** np.arange(6)  # Tried in turn near a wall,
FINE_SPACING = 0.02  # and this if none keeps off it.
WALL = 2.5  # A wall drops this many times as far as the parabola does.
FIRST_WIDTH = 0.3  # Of the prior's scale: a group has few data.
BLOCK_FLOATS = 2**15  # Effects that are solved together, so that their arrays fit in the cache.

# Newton's method. It stops when no step or log stretch exceeds a tolerance, which tightens as there
# are more groups to add their errors. What remains of those is the marginal's roughness.
MAX_SWEEPS, TOLERANCE, TOTAL_TOLERANCE = 50, 0.01, 2
ROUGHNESS_PER_GROUP, MAX_ROUGHNESS = 2e-4, 0.02
EVALUATIONS_PER_EFFECT = 12  # About what a solution takes, from a near start.
DAMPED_FROM = MAX_SWEEPS / 4  # What has not settled by then is swinging to and fro.
FIRST_STEP = 4  # Standard deviations, for terms that grow exponentially. It doubles each sweep.
MAX_FALL = 20.0  # Nats. A group that falls further has leapt over a wall,
RETREAT = 0.7, 0.3  # and goes to this blend of its old place and its new.
# Limits on what one Hessian may do to a frame, in the old frame's units.
MAX_RISE, MAX_CURVATURE, MAX_OVERLAP, SQUARED_LENGTHS = 1e8, 70, 30, (1e-2, 1e2)

# A restart has found a rival mode if it ends so many standard deviations away, and within so many
# nats of the first one's mass.
RESTARTS, RIVAL_DISTANCE, RIVAL_DEPTH = 8, 4, 7
TOTAL_TAIL_SHARE = 0.02  # Of a heavy tail, over all the effects. It is spent on wasted trials.

# Fits targets of shape (..., row), with a precision for each row.
Regress = Callable[[Array, Array | float], Regression]


class GroupLaplace:
    """Matches a normal to every continuous group by Newton's method, for many φ at once."""

    def __init__(self, groups: Groups, start: Array, is_local: bool = False) -> None:
        self._is_local = is_local
        self.groups, members = groups, groups.members.T
        self._effects = members.shape[1]
        self.roughness = min(MAX_ROUGHNESS, ROUGHNESS_PER_GROUP * len(members))
        self.evaluations = EVALUATIONS_PER_EFFECT * self._effects
        # Newton's method starts from the solution at the best φ so far.
        self._best, self._centre = -np.inf, start[members]
        widths = FIRST_WIDTH * groups.posterior.rough_prior.scale[members]
        self._frame = widths[..., None] * np.eye(self._effects)
        # The first solution, at a fine spacing, shows how wide a one is safe.
        self._spacing = np.full(len(members), FINE_SPACING)
        self._spacing = self._widest_spacing(start[None, groups.hyperparameters])

    def _widest_spacing(self, phi: Array) -> Array:
        """Return a spacing for each group that keeps its differences off any steep wall."""
        (centre,), (frame,), _ = self._newton(phi, self._centre, self._frame)
        steps = np.einsum("s,k,gab->skbga", SPACINGS, [1, -1], frame).reshape(-1, *centre.shape)
        points = np.concatenate([centre[None], centre + steps])
        logp = self.groups.terms(phi.repeat(len(points), 0), points)[:, :-1]
        drops = (logp[0] - logp[1:]).reshape(len(SPACINGS), -1, len(centre)).max(axis=1)
        is_clear = drops < WALL * SPACINGS[:, None] ** 2 / 2
        return np.where(is_clear.any(axis=0), SPACINGS[is_clear.argmax(axis=0)], FINE_SPACING)

    def _solve(self, phi: Array) -> tuple[Array, Array, Array]:
        centre, frame, log_masses = self._newton(phi, self._centre, self._frame)
        logps = np.fmax(log_masses.sum(axis=1), -np.inf)
        if logps.max() > self._best:
            best = logps.argmax()
            self._best, self._centre, self._frame = logps[best], centre[best], frame[best]
        return centre, frame, log_masses

    def log_marginal(self, phi: Array) -> Array:
        """Return the approximate log density of each row of φ."""
        log_marginal, possible = np.full(len(phi), -np.inf), np.flatnonzero(self._allows(phi))
        for rows in self._blocks(possible) if possible.size else ():
            log_marginal[possible[rows]] = self._solve(phi[possible[rows]])[2].sum(axis=1)
        return log_marginal

    def centre(self, phi: Array) -> Array:
        """Return the whole point that has every group at its summit for one φ."""
        summits, *_ = self._newton(phi[None], self._centre, self._frame)
        return self.groups.joined(phi[None], summits)[0]

    def _allows(self, phi: Array) -> Array:
        """Say which rows have integers in range. Many may not, and each would raise by itself."""
        groups, posterior = self.groups, self.groups.posterior
        if not posterior.has_integers:
            return np.ones(len(phi), bool)
        return posterior.log_density(groups.joined(phi, self._centre)) > -np.inf

    def _blocks(self, phi: Array) -> list[slice]:
        return row_blocks(len(phi), self.groups.members.size, BLOCK_FLOATS)

    def conditional(
        self, design: Array, centre: Array, regress: Regress, rng: Rng
    ) -> Effects | None:
        """Return the groups' density given φ, or None if some group has several modes."""
        self._best = -np.inf
        typical = self._solve(centre[None])
        if not self._is_local and not self._is_unimodal(centre, *typical, rng):
            return None
        blocks = self._blocks(design)
        locations, frames, log_masses = in_blocks(lambda rows: self._solve(design[rows]), blocks)
        diagonal, lower = np.einsum("rgaa->agr", frames), np.tril_indices(self._effects, -1)
        weights = np.where(np.isfinite(log_masses).all(axis=1), 1.0, 0.0)
        # Groups shrink alike, so one precision for each φ serves all.
        precisions = np.exp(-2 * np.log(diagonal).mean(axis=(0, 1)))
        return Effects(
            self._effects,
            regress(locations.T, weights * precisions),
            regress(np.log(diagonal), weights),
            regress(frames[:, :, lower[0], lower[1]].T / diagonal[lower[0]], weights),
            self._shapes(centre, *typical[:2]),
        )

    def _is_unimodal(self, phi: Array, found: Array, frame: Array, masses: Array, rng: Rng) -> bool:
        """Restart every group from dispersed points, and see whether any finds other mass."""
        members, rough_prior = self.groups.members.T, self.groups.posterior.rough_prior
        noise = rng.normal(size=(RESTARTS, *members.shape))
        starts = rough_prior.centre[members] + rough_prior.scale[members] * noise
        # One is the mirror image, for an effect whose sign the data do not see.
        starts[0] = 2 * rough_prior.centre[members] - found[0]
        others, _, other_masses = self._newton(np.tile(phi, (RESTARTS, 1)), starts, frame)
        distance = np.abs(np.linalg.solve(frame, (others - found)[..., None])).max(axis=(2, 3))
        rival = (distance > RIVAL_DISTANCE) & (other_masses[:, :-1] > masses[:, :-1] - RIVAL_DEPTH)
        return bool(np.isfinite(masses).all() and not rival.any())

    def _shapes(self, phi: Array, found: Array, frame: Array) -> Shapes:
        """Tabulate each effect's conditional density along its axis."""
        rows = np.tile(phi, (len(NODES), 1))
        lines = (found + NODES[:, None, None] * frame[..., a] for a in range(self._effects))
        tables = [self.groups.terms(rows, line)[:, :-1].T + LOG_STRETCH for line in lines]
        return Shapes.with_floor(
            np.concatenate(tables), TOTAL_TAIL_SHARE / self.groups.members.size
        )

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
        last_centre, last_logp = centre.copy(), np.full(shape[:2], -np.inf)
        rows, unit = np.arange(len(phi)), np.eye(effects)
        for sweep in range(MAX_SWEEPS):
            own, logp, rises = self._rises(phi[rows], centre[rows], frame[rows])
            slope, change = _parabola(rises, self._spacing[:, None])
            move = np.concatenate([slope, _log_diagonal(change)], axis=-1)
            if sweep > DAMPED_FROM:
                slope, change = slope / 2, (unit + change) / 2
            limit = FIRST_STEP * 2.0**sweep
            step = _times(frame[rows], _times(change, slope.clip(-limit, limit)))

            fell = (logp < last_logp[rows] - MAX_FALL)[..., None]
            last_centre[rows] = np.where(fell, last_centre[rows], centre[rows])
            last_logp[rows] = np.where(fell[..., 0], last_logp[rows], logp)
            back = RETREAT[0] * last_centre[rows] + RETREAT[1] * centre[rows]
            centre[rows] = np.where(fell, back, centre[rows] + step)
            change = np.where(fell[..., None], unit / 2, change)
            frame[rows] = np.einsum("rgab,rgbc->rgac", frame[rows], change)

            # The rise that the step promises is believed up to a nat.
            summit = logp + np.minimum((slope**2).sum(axis=-1) / 2, 1)
            log_masses[rows, :-1] = summit + _log_diagonal(frame[rows]).sum(axis=-1)
            log_masses[rows, -1] = own
            largest_move = np.where(fell, np.inf, np.abs(move)).max(axis=(1, 2))
            is_alive = np.isfinite(last_logp[rows]).all(axis=1) & np.isfinite(own)
            rows = rows[is_alive & (largest_move > min(TOLERANCE, TOTAL_TOLERANCE / groups))]
            if not rows.size:
                break
        log_masses[:, :-1] += effects / 2 * np.log(2 * np.pi)
        return centre, frame, log_masses

    def _rises(self, phi: Array, centre: Array, frame: Array) -> tuple[Array, Array, Rises]:
        """Return φ's own term, and each group's term with its rises over the stencil."""
        offsets = np.vstack([np.zeros(self._effects), stencil(np.eye(self._effects))])
        points = centre + self._spacing[:, None] * np.einsum("rgab,sb->srga", frame, offsets)
        terms = self.groups.terms(np.tile(phi, (len(offsets), 1)), np.concatenate(points))
        terms = terms.reshape(len(offsets), len(phi), -1)
        own, logp = terms[0, :, -1], terms[0, :, :-1]
        rises = np.nan_to_num(np.moveaxis(terms[1:, :, :-1] - logp, 0, -1), nan=0)
        return own, logp, Rises.split(rises.clip(-MAX_RISE, MAX_RISE), self._effects)


def _times(matrices: Array, vectors: Array) -> Array:
    return np.einsum("rgab,rgb->rga", matrices, vectors)


def _log_diagonal(matrices: Array) -> Array:
    return np.log(np.einsum("rgaa->rga", matrices))


def _parabola(rises: Rises, spacing: Array) -> tuple[Array, Array]:
    """Fit the stencil's rises; return Newton's step in the new frame, and that frame in the old."""
    # Scaling all rises leaves the step as it is, and keeps the frame from shrinking too fast.
    excess = np.abs(rises.diagonal).max(axis=-1, keepdims=True) / (MAX_CURVATURE * spacing**2)
    scale = 1 / np.maximum(excess, 1)
    rises = Rises(*(scale * part for part in rises))
    change = _inverse_root(-rises.hessian / spacing[..., None] ** 2)
    return np.einsum("rgab,rga->rgb", change, rises.gradient / spacing), change


def _inverse_root(precision: Array) -> Array:
    """Return lower M with M Mᵀ = precision⁻¹, by Gram-Schmidt, bounded if that is indefinite."""
    size = precision.shape[-1]
    root = np.zeros_like(precision)
    for j in reversed(range(size)):
        column = root[..., j]
        column[..., j] = 1
        for later in range(j + 1, size):
            overlap = (
                (root[..., later] * precision[..., j]).sum(axis=-1).clip(-MAX_OVERLAP, MAX_OVERLAP)
            )
            column -= overlap[..., None] * root[..., later]
        length = np.einsum("...a,...ab,...b->...", column, precision, column)
        column /= np.sqrt(np.abs(length).clip(*SQUARED_LENGTHS))[..., None]
    return root
