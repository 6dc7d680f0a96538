"""The examples' models, which import their neighbours by plain name as scripts do."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import change_point
import hierarchy

__all__ = ["change_point", "hierarchy"]
