import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import numpy as np

from benchmarks.outputs import SAME_BATCHES
from benchmarks.peers import CORE_COUNT, TORCH_CANDIDATES, make_torch_epoch
from benchmarks.targets import expect_speedup
from benchmarks.workload import Workload

PROCESS_POOL_BASELINE = "one bare process for each core"
LETTERS = "abcdefgh"
VOCABULARY = {piece: token_id for token_id, piece in enumerate([*LETTERS, *map("".join, pairwise(LETTERS))])}
WORDS_PER_TEXT = 520

workload = Workload(
    "A pure-Python tokenizer that takes about 1 ms per text, in batches of 64. Headrace uses process workers.",
    sample_count=2048,
    checks=[SAME_BATCHES],
    targets=[expect_speedup(0.95, PROCESS_POOL_BASELINE)],
)


def tokenize_text(text):
    """Split each word into the longest known pieces, and keep the first 512."""
    tokens = []
    for word in text.split():
        while word:
            end = len(word)
            while word[:end] not in VOCABULARY:
                end -= 1
            tokens.append(VOCABULARY[word[:end]])
            word = word[end:]
    return np.array(tokens[:512], np.int32)


class TokenizedTextDataset:
    """Tokenized texts, each a slice of one long string."""

    def __init__(self, count):
        rng = random.Random(0)
        self.count = count
        self.corpus = "".join("".join(rng.choices(LETTERS, k=6)) + " " for _ in range(count + WORDS_PER_TEXT))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return tokenize_text(self.corpus[7 * index : 7 * (index + WORDS_PER_TEXT)])

    def get_batch(self, indices):
        return np.stack([self[index] for index in indices])


@workload.register_headrace
def build_pipeline(sample_count):
    import stages as st

    return st.source(TokenizedTextDataset(sample_count), executor="process") | st.batch(64)


@workload.register_contender("torch", candidates=TORCH_CANDIDATES[1:])
def build_torch(sample_count, workers):
    return make_torch_epoch(TokenizedTextDataset(sample_count), workers, batch_size=64)


@workload.register_contender(PROCESS_POOL_BASELINE, "reference")
def build_process_pool(sample_count):
    texts = TokenizedTextDataset(sample_count)
    pool = ProcessPoolExecutor(CORE_COUNT, multiprocessing.get_context("fork"))
    partitions = [partition.tolist() for partition in np.array_split(np.arange(sample_count), CORE_COUNT)]

    def iterate_epoch():
        # One request and one response for each process, with no streaming.
        tokens = np.concatenate(list(pool.map(texts.get_batch, partitions)))
        yield from np.split(tokens, range(64, sample_count, 64))

    return iterate_epoch
