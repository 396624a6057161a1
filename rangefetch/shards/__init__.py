"""The daemon's processes: their number, keeping them alive, and how they talk. `shared_table.py` has the terms."""
