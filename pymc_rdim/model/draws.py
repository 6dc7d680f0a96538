"""Seeded draws from an unnamed PyMC distribution."""

from collections.abc import Callable
from typing import Any

import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pymc.pytensorf import compile as compile_random
from pymc.pytensorf import find_rng_nodes
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from pymc_rdim.numerics import Array, Rng


class RandomFunction:
    """A compiled random graph that draws from generators of its own."""

    def __init__(
        self, inputs: list[Variable], outputs: list[Variable], **compile_kwargs: Any
    ) -> None:
        # Copies of the generators, so that the user's distribution is left as it was.
        fresh = {old: pytensor.shared(old.get_value()) for old in find_rng_nodes(outputs)}
        outputs = clone_replace(outputs, fresh)
        self._generators = list(fresh.values())
        options = compile_kwargs | {"on_unused_input": "ignore", "random_seed": False}
        self.function = compile_random(inputs, outputs, **options)

    def seed(self, rng: Rng) -> None:
        """Reseed from a NumPy generator."""
        for generator, child in zip(
            self._generators, rng.spawn(len(self._generators)), strict=True
        ):
            generator.set_value(child, borrow=True)


def drawer(dist: Variable) -> Callable[[Rng, int], Array]:
    """Return a function from a generator and a count to that many draws."""
    count = pt.scalar(dtype="int64")
    draws = change_dist_size(dist, (count,), expand=True)
    with pytensor.config.change_flags(cxx=""):
        random = RandomFunction([count], [draws], mode="FAST_COMPILE")

    def draw(rng: Rng, size: int) -> Array:
        random.seed(rng)
        return random.function(size)[0]

    return draw


def shape_of(dist: Variable, point: dict[Variable, Array] | None = None) -> tuple[int, ...]:
    """Return the shape of one draw, given values for any inputs."""
    if None not in dist.type.shape:
        return tuple(dist.type.shape)
    point = point or {}
    with pytensor.config.change_flags(cxx=""):
        random = RandomFunction(list(point), [dist], mode="FAST_COMPILE")
    return tuple(random.function(*point.values())[0].shape)
