"""Decoding every picture once, before anything long depends on it."""

import hashlib
import os

import numpy as np
from tqdm import tqdm

from data.index import Index
from data.problems import Problems
from utils.images import ImageFile, open_bytes, verify_image
from utils.messages import FileError
from utils.prefetch import prefetch

THREADS = min(os.cpu_count() or 1, 16)


def _digest(image: ImageFile) -> bytes | FileError:
    try:
        verify_image(image)
    except FileError as error:
        return error
    with open_bytes(image) as file:
        return hashlib.sha256(file.read()).digest()[:16]


class PictureChecker:
    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self._known: dict[ImageFile, bytes] = {}

    def digests(self, index: Index) -> np.ndarray:
        """Equal for copies of one file, and empty for a picture that cannot be read."""
        files = index.files()
        new = [file for file in dict.fromkeys(files) if file not in self._known]
        results = prefetch(_digest, new, THREADS)
        results = tqdm(results, "checking", len(new), leave=False, unit=" images", delay=2)
        for file, result in zip(new, results, strict=True):
            if isinstance(result, FileError):
                self.problems.fail(result)
            self._known[file] = result if isinstance(result, bytes) else b""
        return np.array([self._known[file] for file in files], "S16")
