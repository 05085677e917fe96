"""`get_cu_seqlens` on torch tensors."""

import torch

import stages as st


def test_get_cu_seqlens_tensor_returns_int32_tensor():
    offsets, max_length = st.get_cu_seqlens(torch.tensor([[1, 1, 0], [1, 2, 2]]))
    assert (offsets.tolist(), offsets.dtype, max_length) == ([0, 2, 3, 4, 6], torch.int32, 2)
