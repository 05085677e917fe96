"""For PyTorch: a drop-in DataLoader, and stages for devices and ranks."""

from pipeline.extension import require_optional

require_optional("torch", "torch")

from stages.torch.dataloader.loader import DataLoader  # noqa: E402
from stages.torch.device import to_torch  # noqa: E402
from stages.torch.gather import gather_state  # noqa: E402
from stages.torch.lockstep import lockstep  # noqa: E402

__all__ = ["DataLoader", "gather_state", "lockstep", "to_torch"]
