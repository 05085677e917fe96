"""The arguments of `decode_audio`, and its limits."""

from dataclasses import dataclass

from pipeline.extension import validate_bool, validate_choice, validate_int, validate_positive

MIN_SAMPLE_RATE_HZ = 1000
MAX_SAMPLE_RATE_HZ = 768_000
MAX_CHANNEL_COUNT = 64
MAX_DURATION_SECONDS = 24 * 3600
MAX_DECODED_BYTES = 1 << 30

_FLOAT32_BYTES = 4


@dataclass
class AudioSettings:
    sample_rate: int | None
    mono: bool
    duration: float | None
    crop: str

    def __post_init__(self) -> None:
        validate_bool("mono", self.mono)
        validate_choice("crop", self.crop, "start", "random")
        if self.sample_rate is not None:
            self.sample_rate = validate_int("sample_rate", self.sample_rate, MIN_SAMPLE_RATE_HZ)
            if self.sample_rate > MAX_SAMPLE_RATE_HZ:
                raise ValueError(f"sample_rate must be at most {MAX_SAMPLE_RATE_HZ}, not {self.sample_rate}")
        if self.duration is None:
            if self.crop == "random":
                raise ValueError("crop='random' requires duration: pass the excerpt's length in seconds")
            return
        self.duration = validate_positive("duration", self.duration)
        min_duration = 1 / (self.sample_rate or MIN_SAMPLE_RATE_HZ)
        if not min_duration <= self.duration <= MAX_DURATION_SECONDS:
            raise ValueError(
                f"duration must be from {min_duration:g} to {MAX_DURATION_SECONDS} seconds, not {self.duration}"
            )
        if self.sample_rate is not None:
            validate_decoded_size(round(self.duration * self.sample_rate), 1)


def validate_stream_limits(sample_rate: int, channel_count: int, sample_count: int) -> None:
    if not MIN_SAMPLE_RATE_HZ <= sample_rate <= MAX_SAMPLE_RATE_HZ:
        raise ValueError(
            f"the file's sample rate of {sample_rate} Hz is outside the limits of {MIN_SAMPLE_RATE_HZ} to "
            f"{MAX_SAMPLE_RATE_HZ} Hz: resample or remove it"
        )
    if channel_count > MAX_CHANNEL_COUNT:
        raise ValueError(
            f"the file has {channel_count} channels, over the limit of {MAX_CHANNEL_COUNT}: split or remove it"
        )
    if sample_count > MAX_DURATION_SECONDS * sample_rate:
        raise ValueError(
            f"the file has a duration of {sample_count / sample_rate:.0f} s, over the limit of "
            f"{MAX_DURATION_SECONDS} s: split or remove it"
        )


def validate_decoded_size(sample_count: int, channel_count: int) -> None:
    size = sample_count * channel_count * _FLOAT32_BYTES
    if size > MAX_DECODED_BYTES:
        raise ValueError(
            f"the decoded audio would take {size} bytes, over the limit of {MAX_DECODED_BYTES}: "
            "pass a shorter duration=, or split the file"
        )
