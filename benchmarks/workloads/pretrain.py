import json
import multiprocessing
import os
import random
from compression import zstd
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import batched, islice

import numpy as np

from benchmarks.outputs import Check
from benchmarks.peers import CORE_COUNT, TORCH_CANDIDATES, make_torch_epoch
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload
from benchmarks.workloads.python import LETTERS, VOCABULARY

ROW_LENGTH = 2048
BATCH_SIZE = 8
BUFFER_SIZE = 1000
PARTITION_COUNT = 16
FILES_PER_CORPUS = 16
DOCUMENTS_PER_FILE = {"web": 240, "code": 120, "books": 40}  # also the weights of the mixture
WEIGHTS = [count / sum(DOCUMENTS_PER_FILE.values()) for count in DOCUMENTS_PER_FILE.values()]
BATCHES_PER_EPOCH = 160  # approximately
BARE_TOKENIZER = "the bare tokenizer on all cores"
UNPARTITIONED = "Headrace, for"
PARTITIONED = f"Headrace, {PARTITION_COUNT} partitions"


def list_paths(corpus):
    return [os.path.abspath(f"{corpus}-{index:02}.jsonl.zst") for index in range(FILES_PER_CORPUS)]


def write_corpora():
    rng = random.Random(0)
    words = ["".join(rng.choices(LETTERS, k=rng.randint(2, 8))) for _ in range(5000)]
    for corpus, document_count in DOCUMENTS_PER_FILE.items():
        for path in list_paths(corpus):
            with zstd.open(path, "wt") as file:
                for _ in range(document_count):
                    text = " ".join(rng.choices(words, k=1 + int(rng.lognormvariate(4.2, 0.8))))
                    file.write(json.dumps({"text": text}) + "\n")


def read_documents(path):
    with zstd.open(path, "rt") as file:
        yield from map(json.loads, file)


def tokenize_document(document):
    """Split each word into the longest known pieces."""
    tokens = []
    for word in document["text"].split():
        while word:
            end = len(word)
            while word[:end] not in VOCABULARY:
                end -= 1
            tokens.append(VOCABULARY[word[:end]])
            word = word[end:]
    return np.array(tokens, np.int32)


workload = Workload(
    "Three `.jsonl.zst` corpora, shuffled, mixed, tokenized in workers by a pure-Python tokenizer, and packed into "
    f"rows of {ROW_LENGTH:,} with segment ids and positions, in batches of {BATCH_SIZE}. A sample is a row.",
    sample_count=BATCHES_PER_EPOCH * BATCH_SIZE,
    # The contenders draw different documents, so only statistics are comparable.
    checks=[
        Check(
            "the same shapes and mean token",
            lambda tokens, *_: tokens.mean(axis=1).tolist(),
            lambda actual, expected: np.isclose(np.mean(actual), np.mean(expected), rtol=0.02),
            arguments={"batch_limit": 16},
        )
    ],
    targets=[
        expect_speedup(2, contender_name=UNPARTITIONED),
        expect_speedup(0.9, BARE_TOKENIZER, contender_name=UNPARTITIONED),
        expect_speedup(0.9, UNPARTITIONED, contender_name=PARTITIONED),
    ],
    prepare_inputs=write_corpora,
)


def limit_batches(epoch_fn, batch_limit):
    return lambda: islice(epoch_fn(), batch_limit)


def build_headrace(sample_count, batch_limit=None, **loader_options):
    import stages as st
    from pipeline import Loader

    corpora = [
        st.jsonl(list_paths(corpus)) | st.shard(0, 1) | st.shuffle(BUFFER_SIZE)
        for corpus in DOCUMENTS_PER_FILE
    ]
    documents = st.mix(corpora, WEIGHTS, stop="all") | st.map(tokenize_document, executor="process")
    batches = documents | st.pack(ROW_LENGTH) | st.batch(BATCH_SIZE)
    return limit_batches(Loader(batches, **loader_options).__iter__, batch_limit)


workload.register_contender(UNPARTITIONED, "ours")(build_headrace)
workload.register_contender(PARTITIONED, "ours")(partial(build_headrace, partitions=PARTITION_COUNT))


@workload.register_contender("Grain", candidates=[{"workers": 0}, {"workers": CORE_COUNT}])
def build_grain(sample_count, workers, batch_limit=None):
    import grain

    def read_corpus(corpus):
        paths = grain.MapDataset.source(list_paths(corpus)).shuffle(seed=0).repeat()
        documents = grain.experimental.FlatMapIterDataset(
            paths.to_iter_dataset(grain.ReadOptions(0, 0)), ReadDocuments()
        )
        return grain.experimental.WindowShuffleIterDataset(documents, window_size=BUFFER_SIZE, seed=0)

    class ReadDocuments(grain.experimental.FlatMapTransform):
        max_fan_out = max(DOCUMENTS_PER_FILE.values())

        def flat_map(self, path):
            return list(read_documents(path))

    def order_fields(batch):
        return batch["tokens"], batch["tokens_segment_ids"], batch["tokens_positions"]

    documents = grain.IterDataset.mix(list(map(read_corpus, DOCUMENTS_PER_FILE)), WEIGHTS)
    samples = documents.map(lambda document: {"tokens": tokenize_document(document)})
    rows = grain.experimental.ConcatThenSplitIterDataset(samples, length_struct={"tokens": ROW_LENGTH})
    batches = rows.batch(BATCH_SIZE).map(order_fields)
    if workers:
        batches = batches.mp_prefetch(grain.MultiprocessingOptions(workers))
    # Grain starts new workers for each iterator, so all epochs are parts of one endless iterator.
    iterator = iter(batches)
    return limit_batches(lambda: iterator, batch_limit or sample_count // BATCH_SIZE)


def pack_documents(batch):
    """Pack a list of documents into rows, and drop the remainder, as Hugging Face's examples do."""
    documents = [tokenize_document({"text": text}) for text in batch["text"]]
    tokens = np.concatenate(documents)
    document_numbers = np.repeat(np.arange(len(documents), dtype=np.int32), list(map(len, documents)))
    token_count = len(tokens) - len(tokens) % ROW_LENGTH
    document_numbers = document_numbers[:token_count].reshape(-1, ROW_LENGTH)
    columns = np.arange(ROW_LENGTH, dtype=np.int32)
    is_start = np.diff(document_numbers, prepend=-1) != 0
    return {
        "tokens": list(tokens[:token_count].reshape(-1, ROW_LENGTH)),
        "segment_ids": list(document_numbers - document_numbers[:, :1] + 1),
        "positions": list(columns - np.maximum.accumulate(is_start * columns, axis=1)),
    }


@workload.register_contender("datasets with torch", candidates=TORCH_CANDIDATES[:2])
def build_datasets(sample_count, workers, batch_limit=None):
    import datasets

    def read_corpus(corpus):
        # The JSON builder needs the zstandard package for these files.
        stream = datasets.IterableDataset.from_generator(read_files, gen_kwargs={"paths": list_paths(corpus)})
        return stream.shuffle(seed=0, buffer_size=BUFFER_SIZE)

    documents = datasets.interleave_datasets(list(map(read_corpus, DOCUMENTS_PER_FILE)), WEIGHTS, seed=0)
    rows = documents.map(pack_documents, batched=True, batch_size=500, remove_columns=["text"])
    return limit_batches(make_torch_epoch(rows, workers, batch_size=BATCH_SIZE), batch_limit)


def read_files(paths):
    for path in paths:
        yield from read_documents(path)


_document_groups = []  # forked workers inherit it


def count_group_tokens(group_index):
    return sum(map(len, map(tokenize_document, _document_groups[group_index])))


@workload.register_contender(BARE_TOKENIZER, "reference")
def build_bare_tokenizer(sample_count, batch_limit=None):
    """Tokenize documents that are in memory, and yield one constant batch for each batch's worth of tokens."""
    documents = list(read_files(path for corpus in DOCUMENTS_PER_FILE for path in list_paths(corpus)))
    _document_groups[:] = batched(documents, 64, strict=False)
    tokens = np.concatenate(list(map(tokenize_document, documents[:256])))
    batch = (np.resize(tokens, (BATCH_SIZE, ROW_LENGTH)),) * 3
    pool = ProcessPoolExecutor(CORE_COUNT, multiprocessing.get_context("fork"))

    def iterate_epoch():
        token_count = sum(pool.map(count_group_tokens, range(len(_document_groups))))
        return [batch] * round(token_count / (BATCH_SIZE * ROW_LENGTH))

    return limit_batches(iterate_epoch, batch_limit)
