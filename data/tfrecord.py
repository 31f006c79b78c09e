"""TFRecord, without TensorFlow: the Object Detection API's schema, and SSD-Tensorflow's.

A file is a run of records: length, its checksum, a tf.train.Example, and that one's checksum.
"""

import json
import math
import os
import re
import struct
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from data.annotations import Annotation, Box, are_shares, id_key, stated_size
from data.listing import Listing, parts_of
from data.problems import Problems
from data.source import Source
from data.splits import split_word
from utils.files import read_text
from utils.images import Embedded, open_bytes, open_image
from utils.labels import clean_name
from utils.messages import FileError

FILE_NAME = re.compile(r"\.(tfrecords?|tfrec|records?)([-_.]\d+(-of-\d+)?)?$|-\d+-of-\d+$", re.I)
SHARD = re.compile(r"-(\d+)-of-(\d+)(?=$|\.)")
MAX_RECORD_BYTES = 2**28
HEADER = struct.Struct("<QI")
CORNERS = [f"image/object/bbox/{corner}" for corner in ("xmin", "ymin", "xmax", "ymax")]

Features = dict[str, Sequence[Any]]


@cache
def _example_class() -> Any:
    """tf.train.Example. On the wire, its map of features is a list of (key, value)."""
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    layout = {  # each field is (name, type, repeated), numbered from 1
        "Bytes": [("value", field.TYPE_BYTES, True)],
        "Floats": [("value", field.TYPE_FLOAT, True)],
        "Ints": [("value", field.TYPE_INT64, True)],
        "Feature": [
            ("bytes", "Bytes", False),
            ("floats", "Floats", False),
            ("ints", "Ints", False),
        ],
        "Entry": [("key", field.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("entries", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    for name, fields in layout.items():
        described = file.message_type.add(name=name)
        for number, (field_name, kind, repeated) in enumerate(fields, 1):
            label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            typed = {"type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            described.field.add(name=field_name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def decode_example(record: bytes) -> Features:
    entries = _example_class().FromString(record).features.entries
    return {
        e.key: e.value.bytes.value or e.value.floats.value or e.value.ints.value for e in entries
    }


def encode_example(**kinds: Features) -> bytes:
    """From features under `bytes`, `floats` and `ints`."""
    example = _example_class()()
    for kind, features in kinds.items():
        for key, values in features.items():
            listed = getattr(example.features.entries.add(key=key).value, kind)
            listed.SetInParent()  # even an empty list has a type
            listed.value.extend(values)
    return example.SerializeToString()


def _checksum(content: bytes) -> int:
    import google_crc32c  # here, as only this format needs it

    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame(record: bytes) -> bytes:
    length_checksum = _checksum(struct.pack("<Q", len(record)))
    return HEADER.pack(len(record), length_checksum) + record + struct.pack("<I", _checksum(record))


def read_records(path: str) -> Iterator[tuple[int, bytes]]:
    """Each record, and its offset in the file."""
    with open(path, "rb") as file:
        while header := file.read(HEADER.size):
            offset = file.tell()
            length, checksum = HEADER.unpack(header.ljust(HEADER.size, b"\0"))
            if checksum != _checksum(header[:8]):
                packed = header.startswith((b"\x1f\x8b", b"\x78")) and offset <= HEADER.size
                raise FileError(path, "is compressed; unpack it" if packed else _damage(offset))
            if length > MAX_RECORD_BYTES:
                raise FileError(path, f"has a record over the limit of {MAX_RECORD_BYTES >> 20} MB")
            record = file.read(length)
            if file.read(4) != struct.pack("<I", _checksum(record)):
                raise FileError(path, _damage(offset))
            yield offset, record


def _damage(offset: int) -> str:
    return f"damaged or cut short near byte {offset}, or no TFRecord file"


def _label_map(file: str) -> dict[int, str]:
    names = {}
    for item in re.split(r"\bitem\s*:?\s*\{", read_text(file))[1:]:
        texts = dict(re.findall(r"""(\w*name)\s*:\s*["'](.*?)["']\s*(?=[,}]|$|\w+:)""", item, re.M))
        if texts and (number := re.search(r"\bid\s*:\s*(\d+)", item)):
            names[int(number[1])] = clean_name(texts.get("display_name") or texts.get("name", ""))
    return names


class TFRecordSource(Source):
    format = "tfrecord"

    @staticmethod
    def find(listing: Listing) -> list[str]:
        return [file for file in listing.files if FILE_NAME.search(file)]

    def __init__(self, path: str, files: list[str], listing: Listing, problems: Problems) -> None:
        self.listing = listing
        if len(files) == 1 and SHARD.search(files[0]):  # one shard stands for them all
            files = [f for f in self.find(listing) if SHARD.sub("", f) == SHARD.sub("", files[0])]
        groups = Counter(
            (SHARD.sub("", f), int(shard[2])) for f in files if (shard := SHARD.search(f))
        )
        for (whole, expected), present in groups.items():
            problems.note(whole, "shard(s) are missing", max(expected - present, 0))

        self.files = listing.by_split(files, [split_word(os.path.basename(f)) for f in files])
        self.label_maps: dict[str, dict[int, str]] = {}
        super().__init__(path, list(self.files), problems)

    def _name(self, label: int, file: str) -> str:
        """For records that have only numbers: from the label map beside them, or else any."""
        if file not in self.label_maps:
            found = self.listing.ending(".pbtxt")
            found = [f for f in found if os.path.dirname(f) == os.path.dirname(file)] or found
            first, *others = [_label_map(each) for each in found] or [{}]
            if any(other != first for other in others):
                raise FileError(file, f"its classes could be those of {' or '.join(found)}")
            self.label_maps[file] = first
        if not self.label_maps[file].get(label):
            self.problems.note(file, "file(s) have classes with no names, which go by number")
        return self.label_maps[file].get(label) or str(label)

    def annotations(self, split: str) -> Iterator[Annotation]:
        for file in self.files[split]:
            with self.problems.collecting():
                for number, (offset, record) in enumerate(read_records(file), 1):
                    with self.problems.collecting():
                        yield self._annotation(file, number, offset, record)

    def _annotation(self, file: str, number: int, offset: int, record: bytes) -> Annotation:
        source = f"{file}: record {number}"
        try:
            features = decode_example(record)

            def first(*keys: str) -> Sequence[Any]:
                return next((features[key] for key in keys if features.get(key)), ())

            (encoded,) = features["image/encoded"]
            stated = b"".join(first("image/filename", "image/source_id")[:1]).decode(
                errors="replace"
            )
            name = (parts_of(stated) or [f"{Path(file).stem}-{number}"])[-1]
            image = Embedded(file, name, offset + record.index(encoded), len(encoded))

            labels = first("image/object/class/label", "image/object/bbox/label")
            texts = first("image/object/class/text", "image/object/bbox/label_text")
            names = [clean_name(text.decode()) for text in texts]
            if not any(names):
                names = [self._name(label, file) for label in labels]
            flags = (
                first("image/object/difficult", "image/object/bbox/difficult"),
                first("image/object/is_crowd", "image/object/group_of"),
            )
            columns = [*map(first, CORNERS), *(flag or [0] * len(names) for flag in flags)]
            columns.append(first("image/object/area") or [math.nan] * len(names))
            image_id = next((id_key(text.decode()) for text in first("image/source_id")), None)
            boxes = [Box(*row) for row in zip(names, *columns, strict=True)]
            if not all(are_shares(box[1:5]) for box in boxes):
                raise FileError(source, "its boxes are not in shares of the picture, from 0 to 1")
        except (message.DecodeError, KeyError, TypeError, ValueError, AttributeError):
            cause = "needs image/encoded, and as many classes as image/object/bbox/xmin and so on"
            raise FileError(source, cause) from None
        height, width = (next(iter(first(f"image/{side}")), 0) for side in ("height", "width"))
        return Annotation(
            source,
            image,
            stated_size(height, width),
            boxes,
            True,
            image_id if isinstance(image_id, int) else None,
        )


def _record(filename: str, annotation: Annotation, numbers: Mapping[str, int]) -> bytes:
    height, width = map(int, annotation.size or (1, 1))
    boxes = annotation.boxes
    with open_bytes(annotation.image) as file, open_image(annotation.image) as image:
        encoded, kind = file.read(), str(image.format).lower()
    texts = {"filename": filename, "source_id": str(annotation.id), "format": kind}
    return encode_example(
        bytes={
            "image/encoded": [encoded],
            **{f"image/{key}": [text.encode()] for key, text in texts.items()},
            "image/object/class/text": [box.name.encode() for box in boxes],
        },
        floats={
            key: [box[1 + i] / (height if i % 2 else width) for box in boxes]  # type: ignore[operator]
            for i, key in enumerate(CORNERS)
        }
        | {"image/object/area": [box.area for box in boxes]},
        ints={
            "image/height": [height],
            "image/width": [width],
            "image/object/class/label": [numbers[box.name] for box in boxes],
            "image/object/difficult": [int(box.difficult > box.crowd) for box in boxes],
            "image/object/is_crowd": [int(box.crowd) for box in boxes],
        },
    )


def write_tfrecord(
    splits: Mapping[str, Mapping[str, Annotation]], classes: Mapping[str, int | str], out: Path
) -> None:
    """A file for each split in the Object Detection API's schema, and its label map."""
    numbers = {name: number for number, name in enumerate(classes, 1)}
    for split, pictures in splits.items():
        with (out / f"{split}.tfrecord").open("wb") as file:
            file.writelines(frame(_record(*picture, numbers)) for picture in pictures.items())
    items = (
        f"item {{\n  id: {number}\n  name: {json.dumps(name, ensure_ascii=False)}\n}}\n"
        for name, number in numbers.items()
    )
    (out / "label_map.pbtxt").write_text("".join(items), encoding="utf-8")
