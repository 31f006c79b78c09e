"""Videos in and out of `predict`."""

import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from helpers import small_model, write_noise

from model import save_model
from utils.video import read_frames

TIMES = [0, 40, 80, 200, 240]  # milliseconds, with a gap


def write_clip(path, size=(65, 49), rotation=0):
    """Its top left corner is white."""
    Path(path).parent.mkdir(exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream(
            "libx264", 25, width=size[0], height=size[1], pix_fmt="yuv444p"
        )
        stream.set_display_rotation(rotation)
        for time in TIMES:
            pixels = np.zeros((size[1], size[0], 3), np.uint8)
            pixels[:20, :20] = 255
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize(("rotation", "corner"), [(0, (5, 5)), (90, (-5, 5)), (-90, (5, -5))])
def test_a_phones_video_is_read_upright(rotation, corner):
    write_clip("a.mov", rotation=rotation)
    frames = list(read_frames("a.mov"))
    assert frames[0].pixels.shape == ((65, 49, 3) if rotation else (49, 65, 3))
    assert frames[0].pixels[corner].min() > 200


def test_predict_draws_every_frame_and_survives_bad_files(frcnn):
    save_model(small_model(), "a.pt")
    write_clip("in/a.mp4"), write_clip("in/a.mkv", (32, 32)), write_noise(Path("in/b.jpg"))
    Path("in/broken.mp4").write_bytes(Path("in/a.mp4").read_bytes()[:600])
    Path("in/list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")

    for _ in range(2):
        code, _, err = frcnn("predict", "in", "--load-path=a.pt", "--out=in", "--score-thresh=0.1")
        assert (code, err.count("cannot read the video")) == (1, 2)
    drawn = sorted(path.name for path in Path("in").glob("*.boxes.*"))
    assert drawn == ["a-2.boxes.mp4", "a.boxes.mp4", "b.boxes.jpg"]
    assert [round(1000 * frame.seconds) for frame in read_frames("in/a-2.boxes.mp4")] == TIMES
    entries = json.loads(Path("in/detections.json").read_text())
    moments = {(e["frame"], e["seconds"]) for e in entries if e["image"] == "in/a.mp4"}
    assert moments == {(number, time / 1000) for number, time in enumerate(TIMES)}
