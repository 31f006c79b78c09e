"""What splits are called, which serves for what, and making some where there are none."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

SPLIT_WORD = re.compile(
    r"(?<![a-z])(?:(?P<trainval>train_?val)|(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)"
    r"|(?P<val>val(?:id(?:ation)?)?|eval|dev))(?:set|data|images)?\d*(?![a-z])",
    re.I,
)
MADE = "made-"
# The share of a data set with no splits that falls in each made one or an earlier one.
MADE_SHARES = {"train": 0.8, "val": 0.9, "test": 1.0}


def split_word(text: str) -> str | None:
    """The split that a file's or folder's name speaks of: train2017 in instances_train2017."""
    words = [match[0] for match in SPLIT_WORD.finditer(text)]
    return words[-1] if words else None


def role_of(split: str) -> str:
    """train, val, trainval or test, whatever the spelling. Empty for other names."""
    match = SPLIT_WORD.fullmatch(split_word(split) or "")
    return (match and match.lastgroup) or ""


def group_by_split(files: Sequence[str], *guesses: Sequence[str | None]) -> dict[str, list[str]]:
    """Files under their splits. Each guess names a split, or None, for every file.

    The first guess to tell splits apart is taken, or else one that names them all alike. One
    suggestive name among many means nothing: a folder called train may hold trains.
    """
    telling = [guess for guess in guesses if len(set(guess) - {None}) > 1]
    chosen = next(iter(telling or [guess for guess in guesses if all(guess)]), ["all"] * len(files))
    groups = defaultdict(list)
    for file, split in zip(files, chosen, strict=True):
        groups[split or "other"].append(file)
    return dict(groups)


def with_role(splits: Iterable[str], role: str) -> str | None:
    """The plainest name: train before train_small, and train2017 before train2014."""
    return min(
        sorted((s for s in splits if role_of(s) == role), reverse=True), key=len, default=None
    )


def choose_splits(data_sets: Sequence[Sequence[str]]) -> list[dict[str, str]]:
    """For each of the joined data sets, which split trains, which validates and which tests."""
    roles = {role_of(split) for splits in data_sets for split in splits}
    if all(len(splits) == 1 for splits in data_sets) and not (
        len(data_sets) > 1 and roles & {"val", "test"} and roles - {"val", "test"}
    ):
        return [{role: MADE + role for role in MADE_SHARES} for _ in data_sets]
    return [_roles(splits, "test" in roles) for splits in data_sets]


def _roles(splits: Sequence[str], has_test: bool) -> dict[str, str]:
    if len(splits) == 1 and not role_of(splits[0]):
        return {"train": splits[0]}
    train, trainval, val, test = (
        with_role(splits, r) for r in ("train", "trainval", "val", "test")
    )
    found = {
        "train": (trainval or train) if has_test else (train or trainval),
        "val": val,
        "test": test,
    }
    return {role: split for role, split in found.items() if split}


def made_role(stem: str) -> str:
    """A picture's made split depends on its name alone, so adding others never moves it."""
    original = stem.partition(".rf.")[0]  # Roboflow's altered copies of a picture stay together
    digest = hashlib.sha256(f"frcnn:{original}".encode(errors="replace")).digest()
    draw = int.from_bytes(digest[:4]) / 2**32
    return next(role for role, share in MADE_SHARES.items() if draw < share)
