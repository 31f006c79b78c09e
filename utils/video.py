"""Video files, through PyAV, which the `video` extra installs."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from utils.files import atomic_write
from utils.messages import FileError, first_line

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv")
# A playlist under such a name could otherwise make FFmpeg open other files, or addresses.
CONTAINERS = "mov,avi,matroska,mpeg,mpegts,mpegvideo,asf"
CLOCK = Fraction(1, 90_000)


class Frame(NamedTuple):
    pixels: np.ndarray  # uint8 [H, W, 3], upright
    number: int
    seconds: float
    rate: Fraction  # the video's frames a second


def is_video(path: str) -> bool:
    return path.lower().endswith(VIDEO_SUFFIXES)


def read_frames(path: str) -> Iterator[Frame]:
    if not find_spec("av"):
        raise FileError(path, "reading a video needs PyAV: pip install av")
    import av

    number, seconds = -1, -1.0
    try:
        with (
            open(path, "rb") as file,
            av.open(file, "r", options={"format_whitelist": CONTAINERS}) as video,
        ):
            stream = video.streams.video[0] if video.streams.video else None
            for number, frame in enumerate(video.decode(stream) if stream else ()):
                guess = stream and (stream.guessed_rate or stream.average_rate)
                rate, stated = (
                    Fraction(guess.numerator, guess.denominator) if guess else Fraction(25),
                    frame.time,
                )
                # Some files give no times, or give them out of order.
                seconds = max(
                    stated
                    if stated is not None and stated > seconds + CLOCK
                    else seconds + 1 / rate,
                    0.0,
                )
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                yield Frame(np.ascontiguousarray(pixels), number, seconds, rate)
    except (av.FFmpegError, OSError) as error:
        where = f" after {number + 1} frames" if number >= 0 else ""
        cause = getattr(error, "strerror", None) or first_line(error)
        raise FileError(path, f"cannot read the video{where}: {cause}") from None
    if number < 0:
        raise FileError(path, "has no video frames")


class VideoWriter:
    """H.264 in MP4, which any browser plays. Frames keep their times."""

    def __init__(self, container: Any, first: Frame) -> None:
        height, width = (n + n % 2 for n in first.pixels.shape[:2])  # as the pixel format needs
        picture = {"height": height, "width": width, "pix_fmt": "yuv420p", "time_base": CLOCK}
        self.container = container
        self.stream = container.add_stream("libx264", first.rate, {"preset": "veryfast"}, **picture)

    def add(self, picture: Image.Image, seconds: float) -> None:
        import av

        frame = av.VideoFrame.from_image(picture)
        frame.pts, frame.time_base = round(seconds / CLOCK), CLOCK
        self.container.mux(self.stream.encode(frame))


@contextmanager
def write_video(path: Path, first: Frame) -> Iterator[VideoWriter]:
    import av

    with atomic_write(path) as file, av.open(file, "w", format="mp4") as container:
        writer = VideoWriter(container, first)
        yield writer
        container.mux(writer.stream.encode())
