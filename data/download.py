"""The official PASCAL VOC archives."""

from http.client import HTTPException
from pathlib import Path

from utils.files import atomic_folder
from utils.messages import UserError, first_line, log

# VOC2012's test labels were never published.
ARCHIVES = {"voc2007": ("2007", "2007-test"), "voc2012": ("2012",)}


def download_voc(name: str, cache: Path) -> Path:
    """The data set's folder in the cache, fetched and checked first if it is not there."""
    folder = cache / name
    if folder.is_dir():
        return folder

    from torchvision.datasets.utils import download_and_extract_archive
    from torchvision.datasets.voc import DATASET_YEAR_DICT

    archives = [DATASET_YEAR_DICT[year] for year in ARCHIVES[name]]
    with atomic_folder(folder) as partial:
        for archive in archives:
            url, filename, md5 = archive["url"], archive["filename"], archive["md5"]
            log.info(f"Fetching {url}")
            try:
                download_and_extract_archive(url, cache, partial, filename, md5)
            except (OSError, RuntimeError, HTTPException) as error:
                raise UserError(
                    f"cannot fetch {url} ({first_line(error)}). Try again, put a copy at "
                    f"{cache / filename}, or pass an unpacked VOC folder as --data"
                ) from None
    for archive in archives:
        (cache / archive["filename"]).unlink(missing_ok=True)
    return folder
