"""Running a detector over users' pictures and videos, and drawing what it finds.

Reading, the network and drawing each have a thread, and are only a few pictures apart.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor
from tqdm import tqdm

from utils.drawing import draw_boxes
from utils.files import UniqueNames, safe_name
from utils.folders import list_files
from utils.images import is_image
from utils.messages import UserError, log
from utils.prefetch import prefetch
from utils.preprocess import to_tensor
from utils.structures import Detections
from utils.video import Frame, VideoWriter, is_video, read_frames, write_video

# Sets what we write apart from what users own, even in one folder.
DRAWN = ".boxes"


class Input(NamedTuple):
    path: str
    image: Tensor
    frame: Frame | None = None


def _is_drawn(path: str) -> bool:
    return path.endswith((f"{DRAWN}.jpg", f"{DRAWN}.mp4"))


def list_inputs(paths: Sequence[str]) -> list[str]:
    """Files as they were given, and the pictures and videos anywhere under folders."""
    if not paths:
        raise UserError("name at least one picture or video, or a folder of them")
    inputs = []
    for path in paths:
        if Path(path).is_dir():
            found = [
                f for f in list_files(path) if (is_image(f) or is_video(f)) and not _is_drawn(f)
            ]
            if not found:
                raise UserError(f"{path}: holds no pictures or videos")
            inputs += found
        elif Path(path).exists():
            inputs.append(path)
        else:
            raise UserError(f"{path}: no such file or folder")
    return list(dict.fromkeys(inputs))


def _read(paths: Sequence[str], unreadable: list[str]) -> Iterator[Input]:
    any_read = False
    for path in paths:
        try:
            for frame in read_frames(path) if is_video(path) else [None]:
                yield Input(path, to_tensor(frame.pixels if frame else path), frame)
                any_read = True
        except UserError as error:
            unreadable.append(path)
            if path == paths[-1] and not any_read:  # earlier results are not replaced by none
                raise
            log.error(str(error))


class _Artist(ExitStack):
    """Draws inputs in their order, and keeps a video's file open between its frames."""

    def __init__(self, paths: Sequence[str], label_names: Sequence[str], out: Path) -> None:
        super().__init__()
        self.label_names, self.out, self.stems = label_names, out, UniqueNames()
        self.video: VideoWriter
        for path in filter(_is_drawn, paths):  # a drawing given as input must not be drawn over
            self.stems.claim(Path(path).stem.removesuffix(DRAWN))

    def draw(self, found: tuple[Input, Detections]) -> list[dict[str, Any]]:
        (path, image, frame), detections = found
        picture = draw_boxes(image, self.label_names, *detections)
        if not frame or frame.number == 0:
            self.close()
            stem = self.stems.claim(safe_name(Path(path).stem)) + DRAWN
            if frame:
                self.video = self.enter_context(write_video(self.out / f"{stem}.mp4", frame))
            else:
                picture.save(self.out / f"{stem}.jpg", quality=90)
        if frame:
            self.video.add(picture, frame.seconds)
        when = {"frame": frame.number, "seconds": round(frame.seconds, 3)} if frame else {}
        return [
            {
                "image": path,
                "label": self.label_names[label],
                "score": round(score, 6),
                "box": [round(x, 3) for x in box],
                **when,
            }
            for box, label, score in zip(*(column.tolist() for column in detections), strict=True)
        ]


def draw_predictions(
    paths: Sequence[str],
    predict: Callable[[Tensor], Detections],
    label_names: Sequence[str],
    out: Path,
    unreadable: list[str],
) -> Iterator[dict[str, Any]]:
    """Draw each input into `out`, and yield the entries of detections.json.

    A file that cannot be read is reported and added to `unreadable`, and the rest go on.
    """
    reader = _read(paths, unreadable)
    with _Artist(paths, label_names, out) as artist, ExitStack() as threads:
        ahead = threads.enter_context(
            closing(prefetch(lambda _: next(reader, None), count(), threads=1))
        )
        found = ((each, predict(each.image)) for each in iter(ahead.__next__, None))
        drawn = threads.enter_context(closing(prefetch(artist.draw, found, threads=1)))
        total = None if any(map(is_video, paths)) else len(paths)
        for entries in tqdm(drawn, "predicting", total, leave=False, unit=" images"):
            yield from entries
