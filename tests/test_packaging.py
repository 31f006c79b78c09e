"""The wheel, used from outside the checkout."""

import os
import subprocess
import sys
import zipfile
from importlib.util import find_spec

from helpers import ROOT, free_port, require


def test_the_wheel_trains_beside_a_users_own_modules(tmp_path, tiny_data):
    require(find_spec("build") and find_spec("hatchling"), "build and hatchling")
    # The wheel is built from the source archive, so this covers both.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir=dist", ROOT]
    subprocess.run(build, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"frcnn"}
    assert {"frcnn/model/ops/nms.cu", "frcnn/utils/dashboard/static/shelves.js"} <= set(names)

    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target=site", wheel]
    subprocess.run(install, check=True, capture_output=True)
    for name in ("utils", "data", "model", "config", "trainer"):
        (tmp_path / f"site/{name}.py").write_text("raise ImportError('the user\\'s own')")
    options = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}, "check": True}

    flags = ["--model=demo", "--min-size=48", "--epoch=1", "--pretrained=False", "--out=run"]
    train = ["site/bin/frcnn", "train", f"--data={tiny_data}", f"--port={free_port()}", *flags]
    subprocess.run(train, **options)
    code = "from frcnn.model import load_model; print(*load_model('run/best.pt').label_names)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, **options)
    assert result.stdout.split() == [b"astronaut", b"cat", b"coin", b"cup"]
