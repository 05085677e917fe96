"""The channels, background and dtype of decoded pixels."""

from dataclasses import dataclass

type Color = tuple[int, int, int]

WHITE = (255, 255, 255)


@dataclass(frozen=True, slots=True)
class PixelFormat:
    """The arguments `mode`, `background`, `dtype` and `allow_truncated` of `decode_image`."""

    mode: str
    background: Color | None
    dtype: str
    allow_truncated: bool = False

    @property
    def channel_count(self) -> int:
        return 3 if self.mode == "RGB" else 1
