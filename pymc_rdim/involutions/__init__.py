"""The user's involutive moves, and their Jacobians."""
