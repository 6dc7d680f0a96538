from types import SimpleNamespace

import xarray as xr


def as_run(**arrays):
    """Return arrays of shape (chain, draw, ...) as another sampler's result."""
    variables = {
        name: (["chain", "draw", *(f"{name}_{i}" for i in range(array.ndim - 2))], array)
        for name, array in arrays.items()
    }
    return SimpleNamespace(posterior=xr.Dataset(variables))
