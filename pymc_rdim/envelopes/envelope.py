"""A frozen envelope with its constant, and its stored form."""

import json
import os
import zipfile
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pymc_rdim.envelopes.density import Density, Mixture
from pymc_rdim.envelopes.features import Regression
from pymc_rdim.envelopes.grouped import Classes, Effects, Grouped
from pymc_rdim.envelopes.linear import Linear
from pymc_rdim.envelopes.screened import Screened, Surrogate
from pymc_rdim.envelopes.shapes import Shapes
from pymc_rdim.envelopes.space import Space
from pymc_rdim.envelopes.student import StudentT
from pymc_rdim.envelopes.table import Table
from pymc_rdim.envelopes.triangular import Triangular
from pymc_rdim.numerics import Array, Rng

FORMAT = "pymc_rdim envelope"
VERSION = 1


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

    Pass it as ``envelope=`` to reuse a fit.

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
    walk_factor : array or None
        Where h is poor, the scale of a random walk that is cycled with the chain.
    landmarks : array
        A few posterior points, each followed by its log density: they show a change of data.
    """

    space: Space
    density: Density
    log_c: float
    report: FitReport
    angle_centre: Array
    walk_factor: Array | None
    landmarks: Array

    def __repr__(self) -> str:
        base = self.density.base if isinstance(self.density, Screened) else self.density
        parts = base.components if isinstance(base, Mixture) else [base]
        kinds = [type(part).__name__ for part in parts]
        family = " + ".join(f"{kinds.count(kind)} {kind}" for kind in dict.fromkeys(kinds))
        family += ", screened" * (base is not self.density)
        return (
            f"Envelope({', '.join(self.space.names)}: {family}; log_c={self.log_c:.2f}, "
            f"{self.report.trials_per_draw:.1f} trials a draw, "
            f"fitted with {self.report.evaluations:,} evaluations)"
        )

    def sample(self, size: int, rng: Rng | int | None = None) -> dict[str, Array]:
        """Draw from h.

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
        header = {"format": FORMAT, "version": VERSION, "envelope": _encode(self, arrays)}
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
                    return _decode(header["envelope"], archive)
                reason = f"it holds version {header['version']} of a {header['format']}"
                remedy = "Upgrade pymc_rdim"
            except (ValueError, LookupError, TypeError, EOFError, OSError, zipfile.BadZipFile):
                reason, remedy = "it is damaged or is no envelope", "Call fit_envelope again"
        raise ValueError(f"Cannot load an envelope from {path}: {reason}. {remedy}.")


_STORED = (
    Envelope,
    FitReport,
    Space,
    Mixture,
    StudentT,
    Triangular,
    Grouped,
    Linear,
    Effects,
    Screened,
    Surrogate,
    Classes,
    Regression,
    Shapes,
    Table,
)
_CLASSES = {kind.__name__: kind for kind in _STORED}


def _encode(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, np.ndarray):
        name = f"array{len(arrays)}"
        arrays[name] = value
        return {"array": name}
    if isinstance(value, tuple):
        return [_encode(item, arrays) for item in value]
    if type(value) in _STORED and is_dataclass(value):
        state = {field.name: _encode(getattr(value, field.name), arrays) for field in fields(value)}
        return {"class": type(value).__name__, "fields": state}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError("Only a fitted envelope can be saved, not one built from distributions.")


def _decode(value: Any, archive: Any) -> Any:
    if isinstance(value, list):
        return tuple(_decode(item, archive) for item in value)
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return archive[value["array"]]
    state = {name: _decode(item, archive) for name, item in value["fields"].items()}
    return _CLASSES[value["class"]](**state)
