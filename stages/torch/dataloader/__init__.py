"""The implementation of `stages.torch.DataLoader`, a replacement for `torch.utils.data.DataLoader`."""
