"""A frozen envelope with its constant, and its stored form."""

import html
import json
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pymc_rdim.densities.local_fits import LocalFitMoves, LocalFits
from pymc_rdim.exact import proposals
from pymc_rdim.exact.chain import Chain
from pymc_rdim.exact.moves import Move, Walkers
from pymc_rdim.exact.proposals import Density
from pymc_rdim.exact.target.posterior import Posterior
from pymc_rdim.exact.target.space import Space
from pymc_rdim.exact.trials import InnerLoop
from pymc_rdim.fit.migrations import migrations
from pymc_rdim.learning.candidate import Candidate
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.search.start import Status
from pymc_rdim.storage import decode, encode, stored

FORMAT = "pymc_rdim envelope"
VERSION = 5
LANDMARKS = 4
# A start from the inner loop is forgotten after this many times the excess autocorrelation time.
BURN_IN_TIMES, LONGEST_BURN_IN = 12, 200


@stored("FitReport")
@dataclass(frozen=True)
class FitReport:
    """What the fit found, and what it expects of the chain.

    Attributes
    ----------
    evaluations : int
        Points at which the fit evaluated the model.
    modes : int
        Separate modes with mass that the search found.
    search_complete : bool
        False if the search stopped while it was still finding modes.
    log_evidence : float
        The fit's own rough estimate of log ∫π.
    trials_per_draw, autocorrelation_time : float
        Predictions for the chain under this c.
    unreached_mass : float
        The audit's estimate of the posterior mass where π exceeds c·h more than tenfold.
    normaliser_mcse : float
        The error of h's own log normalising constant, where that is estimated, and what a
        rugged search may have missed.
    search_ran : bool
        False if nothing searched for modes, as nothing can with noise or among many coordinates.
    scouts : int
        How many the check sent out; zero if there was no check.
    doubted, drifting : tuple of str
        The variables in which it found a lead that could not be weighed, and in which draws drift.
    """

    evaluations: int
    modes: int
    search_complete: bool
    log_evidence: float
    trials_per_draw: float
    autocorrelation_time: float
    unreached_mass: float
    normaliser_mcse: float = 0.0
    search_ran: bool = True
    scouts: int = 0
    doubted: tuple[str, ...] = ()
    drifting: tuple[str, ...] = ()


@stored("Envelope")
@dataclass(frozen=True, eq=False, repr=False)
class Envelope:
    """A normalised density h and a constant c, from `fit_envelope`.

    Pass it as ``envelope=`` to reuse a fit, or to give a changed model a head start.

    Attributes
    ----------
    space : Space
        Names, shapes and types of the (transformed) variables in a flat vector.
    density : Density
        h, on flat vectors.
    log_c : float
        On the scale of the model's joint density.
    report : FitReport
    angle_centre : array
        Circular variables are sampled within half a turn of these values.
    landmarks : array
        A few posterior points, each followed by its log density.
    path : Path
        The annealing of each trial, if points would not do.
    move : Move or None
        The local move that is cycled with the trials, if they would not do alone.
    digest : str
        A hash of the model and data that it was fitted to, if one can vouch for them.
    """

    space: Space
    density: Density
    log_c: float
    report: FitReport
    angle_centre: Array
    landmarks: Array
    path: proposals.Path = proposals.POINT
    move: Move | None = None
    digest: str = ""

    @classmethod
    def of(cls, chosen: Candidate) -> "Envelope":
        """Freeze a candidate."""
        posterior, forecast, search = chosen.posterior, chosen.forecast, chosen.search
        # Local moves that carry a chain go where its trials did not.
        missed = search.unseen_mass + (0 if chosen.is_carried else search.elusive_mass)
        report = FitReport(
            evaluations=0,
            modes=search.modes,
            search_complete=search.status is not Status.UNFINISHED,
            log_evidence=forecast.log_evidence,
            trials_per_draw=forecast.trials,
            autocorrelation_time=forecast.autocorrelation_time,
            unreached_mass=forecast.unreached_mass,
            normaliser_mcse=float(np.hypot(chosen.normaliser_mcse, missed)),
            search_ran=search.status is not Status.NOT_RUN,
        )
        assert posterior.angle_centre is not None
        return cls(
            space=posterior.space,
            density=chosen.density,
            log_c=forecast.log_c,
            report=report,
            angle_centre=posterior.angle_centre,
            landmarks=np.column_stack(chosen.draws)[:LANDMARKS],
            path=chosen.path,
            move=chosen.move,
        )

    @property
    def is_hybrid(self) -> bool:
        """Whether local moves are cycled with the rejection step."""
        return self.move is not None

    @property
    def is_carried(self) -> bool:
        """Whether those moves make the draws, so that what the trials reach was not measured."""
        return bool(np.isnan(self.report.unreached_mass))

    def with_landmarks(self, walkers: Walkers) -> "Envelope":
        """Return it with more landmarks, from which the check will send scouts."""
        return replace(self, landmarks=np.vstack([self.landmarks, np.column_stack(walkers)]))

    def plus(self, local: "Envelope", log_odds: float) -> "Envelope":
        """Return c·h plus another's, which adds mass at these log odds against this one's."""
        ours, theirs = self.report, local.report
        log_c = float(np.logaddexp(self.log_c, local.log_c))
        log_evidence = float(ours.log_evidence + np.logaddexp(0, log_odds))
        shares = np.exp(np.array([ours.log_evidence, theirs.log_evidence]) - log_evidence)
        weights = np.exp(np.array([self.log_c, local.log_c]) - log_c)
        # A draw's trials are c over the mass under c·h, and each part has its own share of that.
        kept = weights @ (1 / np.array([ours.trials_per_draw, theirs.trials_per_draw]))
        report = replace(
            ours,
            modes=ours.modes + 1,
            log_evidence=log_evidence,
            trials_per_draw=float(max(1 / kept, np.exp(log_c - log_evidence))),
            autocorrelation_time=max(ours.autocorrelation_time, theirs.autocorrelation_time),
            unreached_mass=float(shares @ [ours.unreached_mass, theirs.unreached_mass]),
        )
        density = LocalFits((self.density, local.density), weights, (self.path, local.path))
        moves, move = (self.move, local.move), None
        if any(moves):
            move = LocalFitMoves(moves, max(part.cycles for part in filter(None, moves)))
        landmarks = np.vstack([self.landmarks, local.landmarks[:1]])
        return replace(
            self,
            density=density,
            log_c=log_c,
            report=report,
            landmarks=landmarks,
            path=proposals.POINT,
            move=move,
        )

    @property
    def burn_in(self) -> int:
        """How many transitions it takes to forget a start that the inner loop drew."""
        excess = 0 if self.is_hybrid else self.report.autocorrelation_time - 1
        return int(min(np.ceil(BURN_IN_TIMES * excess) + 2, LONGEST_BURN_IN))

    def bound(self, posterior: Posterior) -> "Envelope":
        """Return it with the parts of the model that it reads, which no file or pickle holds."""
        density = self.density.bound(replace(posterior, angle_centre=self.angle_centre))
        return replace(self, density=density, move=self.move and self.move.bound(density))

    def inner_loop(self, posterior: Posterior) -> InnerLoop:
        """Return its trials of a posterior, to which it is `bound`."""
        posterior = replace(posterior, angle_centre=self.angle_centre)
        proposal = self.density.proposal(posterior, self.path)
        return InnerLoop(posterior, proposal, self.log_c, self.report.trials_per_draw)

    def chain(self, posterior: Posterior, rng: Rng, least_batch: int = 1) -> Chain:
        """Return a new chain of a posterior."""
        posterior = posterior.expecting(self.move.gradients if self.move else 0)
        bound, time = self.bound(posterior), self.report.autocorrelation_time
        return Chain(bound.inner_loop(posterior), bound.move, time, rng, least_batch)

    def __repr__(self) -> str:
        return (
            f"Envelope({', '.join(self.space.names)}: {self.density}; log_c={self.log_c:.2f}, "
            f"{self.report.trials_per_draw:.1f} trials a draw, "
            f"fitted with {self.report.evaluations:,} evaluations)"
        )

    def _repr_html_(self) -> str:
        report = self.report
        rows = {
            "variables": html.escape(", ".join(self.space.names)),
            "coordinates": f"{self.space.size:,}",
            "modes found": f"{report.modes}{'' if report.search_complete else ', and counting'}",
            "trials a draw": f"{report.trials_per_draw:.1f}",
            "steps in a trial": self.path.steps or "none",
            "local moves": "yes" if self.is_hybrid else "no",
            "log c": f"{self.log_c:.2f}",
            "evaluations to fit": f"{report.evaluations:,}",
        }
        cells = "".join(f"<tr><th>{name}</th><td>{text}</td></tr>" for name, text in rows.items())
        return f"<table><caption>Envelope</caption>{cells}</table>"

    def sample(self, size: int, rng: Rng | int | None = None) -> dict[str, Array]:
        """Draw from h.

        Where h works out latent variables from the model, an envelope that was loaded from a file
        has only their centres and scales to draw them from.

        Returns
        -------
        dict
            Arrays of ``size`` draws, keyed by the names of the value variables.
        """
        x = self.density.sample(np.random.default_rng(rng), size)
        return dict(zip(self.space.names, self.space.split(x), strict=True))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the envelope to a NumPy ``.npz`` archive, atomically and without pickle."""
        arrays: dict[str, Any] = {}
        header = {"format": FORMAT, "version": VERSION, "envelope": encode(self, arrays)}
        draft = Path(f"{os.fspath(path)}.partial")
        with draft.open("wb") as file:
            np.savez(file, header=json.dumps(header), **arrays)
        draft.replace(path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Envelope":
        """Read an envelope that `save` wrote."""
        with open(path, "rb") as file:
            try:
                archive = np.load(file, allow_pickle=False)
                header = json.loads(archive["header"].item())
                if header["format"] == FORMAT and header["version"] <= VERSION:
                    changed = migrations(header["version"], Envelope)
                    return decode(header["envelope"], archive, changed)
                reason = f"it holds version {header['version']} of a {header['format']}"
                remedy = "Upgrade pymc_rdim"
            except Exception:  # Damage can make zipfile, NumPy's parser or a class raise anything.
                reason, remedy = "it is damaged or is no envelope", "Call fit_envelope again"
        raise ValueError(f"Cannot load an envelope from {path}: {reason}. {remedy}.")
