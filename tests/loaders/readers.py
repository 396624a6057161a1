"""Each library used as its users use it, with nothing patched. Every reader returns plain lists."""

import itertools
import multiprocessing

import numpy as np

from tests.loaders.corpora import LITDATA_BLOCK, SEQUENCE, mosaicml


def in_workers(dataset, **options):
    from torch.utils.data import DataLoader

    return list(DataLoader(dataset, batch_size=None, num_workers=2, collate_fn=_unchanged, **options))


def _unchanged(sample):
    return sample


def _like_spawn(module):
    """Workers that inherit no connection, as under `spawn`, but for the price of one import.

    Forked ones would share the connections that their parent kept alive, and read each other's replies.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([module])
    return context


def olmo(paths, epoch=0, fork=True):
    from olmo.data import IterableDataset, MemMapDataset
    from torch.utils.data import DataLoader

    instances = MemMapDataset(*paths, chunk_size=SEQUENCE, memmap_dtype=np.uint32)
    shuffled = IterableDataset(instances, 4, seed=6198, epoch=epoch)
    loader = DataLoader(
        shuffled, batch_size=4, num_workers=3, multiprocessing_context="fork" if fork else _like_spawn("olmo.data")
    )
    return [row for batch in loader for row in batch["input_ids"].tolist()]


def olmo_core(paths, work_dir, expand_glob=False):
    from olmo_core.data import NumpyFSLDatasetConfig, TokenizerConfig

    dataset = NumpyFSLDatasetConfig(
        paths=paths,
        expand_glob=expand_glob,
        sequence_length=SEQUENCE,
        tokenizer=TokenizerConfig.dolma2(),
        work_dir=str(work_dir),
    ).build()
    dataset.prepare()
    items = in_workers(dataset, multiprocessing_context=_like_spawn("olmo_core.data") if "://" in paths[0] else "fork")
    return dataset.fingerprint, [item["input_ids"].tolist() for item in items]


def webdataset(shards):
    import webdataset

    samples = in_workers(webdataset.WebDataset(shards, shardshuffle=False))
    return [{field: sample[field] for field in ("__key__", "bin", "txt")} for sample in samples]


def _wids_bytes(sample):
    return {"__key__": sample["__key__"], "bin": sample[".bin"].read(), "txt": sample[".txt"].read()}


def wids(index, **options):
    import wids

    return in_workers(wids.ShardListDataset(index, transformations=[_wids_bytes], **options))


def mds(remote, local):
    dataset = mosaicml().StreamingDataset(remote=remote, local=str(local), batch_size=1, shuffle=True, shuffle_seed=7)
    return [sample["tokens"].tolist() for sample in in_workers(dataset)]


def litdata(location, cache_dir, workers=2, stop_after=None, state=None):
    """The batches, and the state from which to resume after them."""
    from litdata import StreamingDataLoader, StreamingDataset, TokensLoader

    dataset = StreamingDataset(
        location, cache_dir=str(cache_dir), item_loader=TokensLoader(LITDATA_BLOCK), shuffle=True
    )
    loader = StreamingDataLoader(dataset, batch_size=2, num_workers=workers)
    if state is not None:
        loader.load_state_dict(state)
    batches = [batch.tolist() for batch in itertools.islice(loader, stop_after)]
    return batches, loader.state_dict()


def hugging_face(format, files):
    import datasets

    return in_workers(datasets.load_dataset(format, data_files=files, split="train", streaming=True))


def batches(dataset, start_method, collate=None):
    """A shuffled epoch of one of rangefetch's own datasets: the order, and what came in it."""
    import torch

    dataset[0]  # The parent has a connection when the workers start.
    order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(0)).tolist()
    loader = torch.utils.data.DataLoader(
        dataset,
        batch_size=8,
        sampler=order,
        num_workers=2,
        multiprocessing_context=start_method,
        collate_fn=collate,
    )
    return order, [item for batch in loader for item in (batch if collate else batch.long().tolist())]
