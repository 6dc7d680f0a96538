"""How the classes of older stored envelopes become today's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pymc_rdim.densities.conditioned import Conditioned
from pymc_rdim.exact.frames import Ellipsoid
from pymc_rdim.exact.moves import LocalMove
from pymc_rdim.exact.paths import FieldMove
from pymc_rdim.exact.proposals import Path
from pymc_rdim.numerics import Array
from pymc_rdim.reductions.groups.density import GroupEffects

Builder = Callable[..., Any]


def migrations(version: int, envelope: Builder) -> dict[str, Builder]:
    """Return, by tag, what builds the classes that have changed since a version."""

    def from_version_1(walk_factor: Array | None, **fields: Any) -> Any:
        """Turn the random walk into a local move with the same steps."""
        if walk_factor is None:
            return envelope(**fields)
        centre = fields["landmarks"][0, :-1]
        frame = Ellipsoid.from_root(centre, walk_factor)
        return envelope(**fields, move=LocalMove(centre + walk_factor.T, frame, 1.0))

    def from_version_2(path: tuple[Path, FieldMove | None], probes: Any, **fields: Any) -> Any:
        """Part the move from the path. The probes vouched for the user's code, as nothing can."""
        built = envelope(**fields, path=path[0])
        return replace(built, move=built.move or path[1])

    if version == 1:
        return {"Envelope": from_version_1, "Grouped": _groups}
    if version == 2:
        return {"Envelope": from_version_2, "Grouped": _groups, "Path": _path_and_move}
    return {}


def _groups(
    shared: Array, members: Array, marginal: Any, regions: Any, conditionals: Any
) -> Conditioned:
    return Conditioned(
        shared, members.ravel(), marginal, GroupEffects(members.shape, regions, conditionals)
    )


def _path_and_move(
    steps: int, step_size: float, local_steps: int, stride: Array | None, cycles: int
) -> tuple[Path, FieldMove | None]:
    move = FieldMove(local_steps, step_size, stride, cycles) if local_steps else None
    return Path(steps, step_size), move
