"""The features, regressions and tabulated shapes that flexible densities are built from."""
