"""Text for a language model: python examples/language_model.py

Two corpora are tokenized in worker processes, mixed 70 to 30 by tokens, and packed into rows of 512.
They come with Python: paragraphs of its language reference, and the source files of asyncio.
"""

import asyncio
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

import stages as st
from pipeline import Loader, Pipeline

PAD_TOKEN = "[PAD]"
UNKNOWN_TOKEN = "[UNK]"
END_TOKEN = "[END]"


def load_corpora() -> tuple[list[str], list[str]]:
    prose = [paragraph for topic in topics.values() for paragraph in topic.split("\n\n")]
    files = sorted(Path(asyncio.__file__).parent.glob("*.py"))
    code = [part for file in files for part in file.read_text(encoding="utf-8").split("\n\n\n")]
    return prose, code


def train_tokenizer(texts: list[str], path: str) -> None:
    """Save a WordPiece tokenizer of the most frequent words to `path`. It splits other words into characters."""
    word_counts = Counter(word for text in texts for word in re.findall(r"\w+|[^\w\s]+", text))
    characters = sorted(set("".join(word_counts)))
    pieces = [
        PAD_TOKEN,
        UNKNOWN_TOKEN,
        END_TOKEN,
        *characters,
        *(f"##{character}" for character in characters),
    ]
    pieces += [word for word, _ in word_counts.most_common(4000) if len(word) > 1]
    vocabulary = {piece: token_id for token_id, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token=UNKNOWN_TOKEN))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(path)


def load_tokenizer(path: str) -> Callable[[list[str]], list[np.ndarray]]:
    tokenizer = Tokenizer.from_file(path).compile()
    end_id = tokenizer.token_to_id(END_TOKEN)
    return lambda texts: [
        np.array([*encoding.ids, end_id], np.int32) for encoding in tokenizer.encode_batch(texts)
    ]


def build_pipeline(prose: list[str], code: list[str], tokenizer_path: str) -> Pipeline:
    # Each worker loads the tokenizer once, and receives 128 texts per call.
    tokenize = st.map_batches(st.per_worker(load_tokenizer, tokenizer_path), size=128, executor="process")
    documents = [st.source(texts) | st.shuffle() | tokenize for texts in (prose, code)]
    # Without size=len the weights would count documents, and the code documents are much longer.
    return st.mix(documents, weights=[0.7, 0.3], size=len) | st.pack(512) | st.batch(8)


async def main(tokenizer_path: str) -> None:
    prose, code = load_corpora()
    train_tokenizer(prose + code, tokenizer_path)
    async with Loader(build_pipeline(prose, code, tokenizer_path), seed=0) as loader:
        row_count = 0
        token_count = 0
        async for batch in loader:
            # Your training step goes here: "tokens", "segment_ids" and "positions" are each (8, 512).
            row_count += len(batch["tokens"])
            token_count += np.count_nonzero(batch["segment_ids"])  # segment 0 is padding
        print(f"{token_count} tokens in {row_count} rows of 512")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(main(f"{directory}/tokenizer.json"))
