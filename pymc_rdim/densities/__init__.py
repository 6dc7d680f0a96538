"""Frozen densities, each beside its fitter."""

from pymc_rdim.densities.family import Family
from pymc_rdim.densities.student.fit import student_mixture
from pymc_rdim.densities.triangular.fit import triangular_maps

# Each round, every family proposes densities, and stacking keeps those that are of use.
FAMILIES: tuple[Family, ...] = (
    triangular_maps,
    student_mixture,
)
