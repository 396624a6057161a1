"""One backend for each store. `schemes.py` says which URLs each one gets."""
