"""Running a detector over users' files, and naming the pictures that it draws."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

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

# Sets what we write apart from what users own, even in one folder.
DRAWN_SUFFIX = ".boxes.jpg"


def list_pictures(paths: Sequence[str]) -> list[str]:
    """Files as they were given, and the pictures anywhere under folders."""
    if not paths:
        raise UserError("name at least one picture, or a folder of them")
    pictures = []
    for path in paths:
        if Path(path).is_dir():
            found = [f for f in list_files(path) if is_image(f) and not f.endswith(DRAWN_SUFFIX)]
            if not found:
                raise UserError(f"{path}: holds no pictures")
            pictures += found
        elif Path(path).exists():
            pictures.append(path)
        else:
            raise UserError(f"{path}: no such file or folder")
    return list(dict.fromkeys(pictures))


def _read(path: str) -> Tensor | UserError:
    try:
        return to_tensor(path)
    except UserError as error:
        return error


def draw_predictions(
    pictures: Sequence[str],
    predict: Callable[[Tensor], Detections],
    label_names: Sequence[str],
    out: Path,
    unreadable: list[str],
) -> Iterator[tuple[str, str, float, list[float]]]:
    """Draw each picture into `out`, and yield its detections as (image, label, score, box).

    A picture that cannot be read is reported and added to `unreadable`, and the rest go on.
    """
    stems = UniqueNames()
    for path in pictures:  # a drawing that is given as input must not be drawn over
        if path.endswith(DRAWN_SUFFIX):
            stems.claim(Path(path).name.removesuffix(DRAWN_SUFFIX))
    images = zip(pictures, prefetch(_read, pictures, threads=1), strict=True)
    for path, image in tqdm(images, "predicting", len(pictures), leave=False, unit=" images"):
        if isinstance(image, UserError):
            unreadable.append(path)
            if len(unreadable) == len(pictures):  # so that earlier results are not replaced by none
                raise image
            log.error(str(image))
            continue

        name = stems.claim(safe_name(Path(path).stem)) + DRAWN_SUFFIX
        detections = predict(image)
        draw_boxes(image, label_names, *detections).save(out / name, quality=90)
        for box, label, score in zip(*(column.tolist() for column in detections), strict=True):
            yield path, label_names[label], round(score, 6), [round(x, 3) for x in box]
