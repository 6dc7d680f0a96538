"""Ways to make a posterior smaller or cheaper, and to lift its envelope to the whole."""

from pymc_rdim.reductions.emulator.reduction import emulated_calls
from pymc_rdim.reductions.groups.reduction import independent_groups
from pymc_rdim.reductions.latent.reduction import latent_fields
from pymc_rdim.reductions.reduction import Finder
from pymc_rdim.reductions.states.reduction import summed_states

# Each finds the ways in which a model's structure allows it. Symmetry is not among them, as only a
# search can find that.
REDUCTIONS: tuple[Finder, ...] = (
    emulated_calls,
    summed_states,
    independent_groups,
    latent_fields,
)
