import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms.functional import normalize

from utils.images import read_header, read_image, verify_image
from utils.messages import UserError
from utils.preprocess import CAFFE_MEAN, CAFFE_STD, Normalize

GREY = np.tile(np.arange(0, 240, 6, dtype=np.uint8), (24, 1))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("L", "PNG"), ("P", "PNG"), ("RGBA", "PNG"), ("CMYK", "JPEG"), ("RGB", "BMP")],
)
def test_colour_modes_whatever_the_name(mode, kind):
    Image.fromarray(GREY).convert(mode).save("a.jpg", kind, quality=100)
    np.testing.assert_allclose(read_image("a.jpg"), np.dstack([GREY] * 3), atol=2)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_16_bits_are_scaled_not_clipped(name):
    Image.fromarray(GREY.astype(np.uint16) * 257).save(name)
    np.testing.assert_array_equal(read_image(name)[..., 0], GREY)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_header_has_the_upright_size(name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(np.tril(GREY)).save(name, exif=exif)
    with open(name, "rb") as file:
        upright = np.asarray(ImageOps.exif_transpose(Image.open(file)).convert("L"))
    assert read_header(name) == (*upright.shape, orientation)
    np.testing.assert_allclose(read_image(name)[..., 0], upright, atol=8)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("share", [0, 0.02, 0.6])
def test_a_damaged_file_is_named(tmp_path, name, share):
    Image.effect_noise((200, 200), 60).save(name)
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(len(whole) * share)])
    for read in (read_image, verify_image):
        with pytest.raises(UserError, match=name):
            read(name)


def test_a_mistyped_exif_tag_does_not_matter(tmp_path):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "maker"})
    make, resolution = b"\x01\x0f\x00\x02", b"\x01\x1a\x00\x02"  # the second is no text
    assert make in exif.tobytes()
    Image.fromarray(GREY).save("a.jpg", exif=exif.tobytes().replace(make, resolution))
    assert read_image("a.jpg").shape == (40, 24, 3)


def test_normalisations_and_their_inverses():
    image = torch.randint(256, (3, 5, 7), dtype=torch.uint8)
    imagenet = normalize(image / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(Normalize()(image), imagenet)

    pixel = torch.tensor([10, 20, 30], dtype=torch.uint8).view(3, 1, 1)
    as_caffe = Normalize(CAFFE_MEAN, CAFFE_STD, bgr=True)
    caffe = [30 - 122.7717, 20 - 115.9465, 10 - 102.9801]
    assert as_caffe(pixel).flatten().tolist() == pytest.approx(caffe)
    for layer in (Normalize(), as_caffe):
        assert torch.equal(layer.inverse(layer(image)), image)
