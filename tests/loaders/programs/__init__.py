"""Users' programs, which know nothing of rangefetch. The tests run them with and without `rangefetch run`."""
