"""Tables, plots and pictures."""

import os
import sys

# A notebook passes its backend on to the commands that it starts, and matplotlib refuses to load
# where that backend is not installed. Plots that go into files need none.
if "IPython" not in sys.modules:
    os.environ.pop("MPLBACKEND", None)
