"""One module or folder for each dataset format: how to recognise, list and check it."""
