"""Small video files, and their frames from a sequential decode."""

import io
from fractions import Fraction

import av
import numpy as np

HEIGHT_PIXELS = 48
WIDTH_PIXELS = 64


def make_frames(frame_count):
    """Return distinct RGB frames of a smooth moving pattern, for which encoders choose B-frames."""
    time, row, column, channel = np.ogrid[:frame_count, :HEIGHT_PIXELS, :WIDTH_PIXELS, :3]
    pattern = np.sin((column + time) / 7 + 2 * channel) + np.cos((row - time) / (6 + channel))
    return (128 + 45 * pattern).astype(np.uint8)


def encode_video(
    frames,
    container_format="mp4",
    codec="libx264",
    *,
    timestamps=None,
    configure=None,
    muxer_options=None,
    **options,
):
    """Return the bytes of a file. `timestamps` are in 1/25 s, and `configure(stream)` runs before encoding."""
    file = io.BytesIO()
    with av.open(file, "w", format=container_format, container_options=muxer_options) as container:
        height, width, _ = frames[0].shape
        options = {"g": "12", "threads": "1"} | options
        stream = container.add_stream(codec, 25, options, width=width, height=height)
        if configure:
            configure(stream)
        encoder = stream.cctx
        for pixels, timestamp in zip(frames, timestamps or range(len(frames)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels).reformat(
                format=encoder.pix_fmt,
                dst_colorspace="itu709" if encoder.colorspace == 1 else "itu601",
                dst_color_range=encoder.color_range or 1,
                threads=1,
            )
            frame.pts = timestamp
            frame.time_base = Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def decode_sequentially(content):
    with av.open(io.BytesIO(content)) as container:
        container.streams.video[0].cctx.thread_count = 1
        flags = av.video.reformatter.Interpolation
        flags = flags.BILINEAR | flags.FULL_CHR_H_INT | flags.ACCURATE_RND
        frames = container.decode(video=0)
        return np.stack(
            [frame.to_ndarray(format="rgb24", interpolation=flags, threads=1) for frame in frames]
        )
