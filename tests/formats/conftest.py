from tests.corpus.conftest import read

__all__ = ["read"]
