"""A frozen envelope with its constant, and its stored form."""

import html
import json
import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pymc_rdim.densities.conditioned import Conditioned, FixedGaussian
from pymc_rdim.densities.features import Regression
from pymc_rdim.densities.mixture import Density, Mixture
from pymc_rdim.densities.retired import Linear
from pymc_rdim.densities.screened.density import Screened, Surrogate
from pymc_rdim.densities.shapes import Shapes
from pymc_rdim.densities.storage import decode, encode
from pymc_rdim.densities.student.density import Independent, StudentT
from pymc_rdim.densities.triangular.density import Triangular
from pymc_rdim.densities.triangular.table import Table
from pymc_rdim.exact import settings as moves
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.settings import LocalMove
from pymc_rdim.exact.space import Space
from pymc_rdim.numerics import Array, Rng
from pymc_rdim.reductions.emulator.density import Emulated, Emulator
from pymc_rdim.reductions.groups.density import Classes, Effects, Grouped
from pymc_rdim.reductions.latent.density import LatentGaussian, Regional, Sites
from pymc_rdim.reductions.latent.precision import Layout, Sparsity
from pymc_rdim.reductions.states.density import States
from pymc_rdim.reductions.symmetry.chart import Chart, Charted, Labels

FORMAT = "pymc_rdim envelope"
VERSION = 2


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
        The witness's estimate of the posterior mass where π exceeds c·h more than tenfold.
    normaliser_mcse : float
        The error of h's own log normalising constant, where that is estimated.
    """

    evaluations: int
    modes: int
    search_complete: bool
    log_evidence: float
    trials_per_draw: float
    autocorrelation_time: float
    unreached_mass: float
    normaliser_mcse: float = 0.0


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
    move : LocalMove or None
        Where h is poor, the move that is cycled with the chain.
    digest, probes
        A hash of the model and data that it was fitted to, and points like the landmarks.
    """

    space: Space
    density: Density
    log_c: float
    report: FitReport
    angle_centre: Array
    landmarks: Array
    path: moves.Path = moves.POINT
    move: LocalMove | None = None
    digest: str = ""
    probes: Array | None = None

    @property
    def is_hybrid(self) -> bool:
        """Whether local moves are cycled with the rejection step."""
        return self.move is not None or self.path.local_steps > 0

    def __repr__(self) -> str:
        base = self.density.base if isinstance(self.density, Screened) else self.density
        parts = base.components if isinstance(base, Mixture) else [base]
        kinds = [type(getattr(part, "conditional", part)).__name__ for part in parts]
        family = " + ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds))
        family += ", screened" * (base is not self.density)
        return (
            f"Envelope({', '.join(self.space.names)}: {family}; log_c={self.log_c:.2f}, "
            f"{self.report.trials_per_draw:.1f} trials a draw, "
            f"fitted with {self.report.evaluations:,} evaluations)"
        )

    def _repr_html_(self) -> str:
        report = self.report
        rows = {
            "variables": html.escape(", ".join(self.space.names)),
            "coordinates": f"{self.space.size:,}",
            "modes found": f"{report.modes}" + ", and counting" * (not report.search_complete),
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
        header = {"format": FORMAT, "version": VERSION, "envelope": encode(self, TAGS, arrays)}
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
                    builders: dict[str, Any] = {tag: kind for kind, tag in TAGS.items()}
                    builders |= {"Envelope": _from_version_1} if header["version"] == 1 else {}
                    return decode(header["envelope"], builders, archive)
                reason = f"it holds version {header['version']} of a {header['format']}"
                remedy = "Upgrade pymc_rdim"
            except (ValueError, LookupError, TypeError, EOFError, OSError, zipfile.BadZipFile):
                reason, remedy = "it is damaged or is no envelope", "Call fit_envelope again"
        raise ValueError(f"Cannot load an envelope from {path}: {reason}. {remedy}.")


# These tags and the classes' field names are the stored format, whatever the classes are called.
TAGS: dict[type, str] = {
    Chart: "Chart",
    Charted: "Charted",
    Classes: "Classes",
    Conditioned: "Conditioned",
    Effects: "Effects",
    Ellipsoid: "Ellipsoid",
    Emulated: "Emulated",
    Emulator: "Emulator",
    Envelope: "Envelope",
    FitReport: "FitReport",
    FixedGaussian: "FixedGaussian",
    Grouped: "Grouped",
    Independent: "Independent",
    Labels: "Labels",
    LatentGaussian: "LatentGaussian",
    Layout: "Layout",
    Linear: "Linear",
    LocalMove: "LocalMove",
    Mixture: "Mixture",
    moves.Path: "Path",
    Regional: "Regional",
    Regression: "Regression",
    Screened: "Screened",
    Shapes: "Shapes",
    Sites: "Sites",
    Space: "Space",
    Sparsity: "Sparsity",
    States: "States",
    StudentT: "StudentT",
    Surrogate: "Surrogate",
    Table: "Table",
    Triangular: "Triangular",
}


def _from_version_1(walk_factor: Array | None, **fields: Any) -> Envelope:
    """Turn version 1's random walk into a local move with the same steps."""
    if walk_factor is None:
        return Envelope(**fields)
    centre = fields["landmarks"][0, :-1]
    frame = Ellipsoid.from_root(centre, walk_factor)
    return Envelope(**fields, move=LocalMove(centre + walk_factor.T, frame, 1.0))
