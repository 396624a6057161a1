"""One module or folder for each dataset format: how to recognise, list and check it."""

import sys

from rangefetch.parsers import npy, tar, tar_index

# Datasets, arrays and tars that 0.1.0 pickled look for the parsers' classes here.
sys.modules.update({f"{__name__}.npy": npy, f"{__name__}.tar": tar, f"{__name__}.tar_index": tar_index})
