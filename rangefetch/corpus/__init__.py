"""From a corpus as its owner says it to the files that it consists of.

with Store(connect) as store:
    corpus = read_corpus(["s3://bucket/part-{000..127}.npy", "index.json"], store)
"""

from rangefetch.corpus.reader import read_corpus
from rangefetch.corpus.shards import Corpus, Shard
from rangefetch.corpus.store import Store

__all__ = ["Corpus", "Shard", "Store", "read_corpus"]
