"""What the tests and benchmarks stand on: a faulty origin, a daemon process, MinIO and other programs."""
