"""Turning CORPUS arguments into the files that they name, and copying those into a folder."""

from rangefetch.corpus.reader import read_corpus
from rangefetch.corpus.shards import Corpus, Shard
from rangefetch.corpus.store import Store

__all__ = ["Corpus", "Shard", "Store", "read_corpus"]
