"""A Levanter cache: a ledger, and zarr arrays that are checked through it.

Each field is a folder with the arrays `offsets` and `data`. offsets[0] is the number of rows, and
offsets[i + 1] is where row i ends in `data`. An array is a run of files `c/<number>`, each holding many
compressed blocks and, at its end, their index. A file or a block that is absent reads as zeros.
"""
