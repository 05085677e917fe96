"""`to_torch` preserves the type of a mapping, such as transformers' BatchEncoding."""

import numpy as np
import torch
from transformers import BatchEncoding

import stages as st
from stages.torch import to_torch
from tests.support.execution import run_epoch


def test_to_torch_with_batch_encoding_keeps_its_type():
    samples = [BatchEncoding({"input_ids": np.full(2, number)}) for number in range(3)]
    (batch,) = run_epoch(st.source(samples) | st.batch(3) | to_torch())
    assert type(batch) is BatchEncoding
    assert torch.equal(batch.input_ids, torch.tensor([[0, 0], [1, 1], [2, 2]]))


def test_batch_encoding_with_refilled_tensor_gives_distinct_padded_rows():
    buffer = torch.zeros(3, dtype=torch.int64)

    def encode(number):
        input_ids = buffer.fill_(number)[:number] if number else torch.tensor([])
        return BatchEncoding({"input_ids": input_ids})

    (batch,) = run_epoch(st.source(range(3)) | st.map(encode) | st.batch(3, pad=-1, lengths=True))
    assert batch.input_ids.tolist() == [[-1, -1], [1, -1], [2, 2]]
    assert batch.input_ids_lengths.tolist() == [0, 1, 2]
