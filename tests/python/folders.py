"""The checkout, and the build folder whose module is being tested."""

from pathlib import Path

import batchlift

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(batchlift.__file__).parents[3]
