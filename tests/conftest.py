import functools
import http.server
import logging
import os
import subprocess
import sys
import threading
from typing import NamedTuple

import pytest
import torch
from helpers import ROOT
from huggingface_hub import constants

import train
from data.demo import write_demo
from utils.messages import log


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Seeded, in a folder of its own, with the log where caplog sees it."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    log.handlers, log.propagate = [], True
    log.setLevel(logging.INFO)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    write_demo(folder, {"train": 6, "val": 2, "test": 3})
    return folder


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """The demo at a small size, from the real ImageNet weights."""
    home = tmp_path_factory.mktemp("trained")
    flags = ["--min-size=120", "--anchor-sizes=20,36,64", "--epoch=2", "--rois=32"]
    command = [sys.executable, ROOT / "train.py", "train", "--env=007", "--visdom=False", *flags]
    cache = os.environ | {"XDG_CACHE_HOME": str(home), "HF_HOME": constants.HF_HOME}
    done = subprocess.run(command, cwd=home, env=cache, stderr=subprocess.PIPE, check=True)
    (home / "checkpoints/007/log.txt").write_bytes(done.stderr)
    return home / "checkpoints/007"


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def frcnn(capsys, monkeypatch):
    """Runs a command line in this process."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["frcnn", *map(str, words)])
        capsys.readouterr()
        try:
            train.main()
            code = 0
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr())

    return run


@pytest.fixture
def web_server(tmp_path):
    """A folder, and the loopback address that serves it."""
    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, server.server_port
        server.shutdown()
