"""visdom, with real servers on loopback and a real browser."""

import json
import re
import signal
import socket
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from importlib.util import find_spec

import pytest
from helpers import ROOT, chromium_page, eventually, free_port, require, voc_xml, write_voc

from utils.dashboard import panes
from utils.dashboard.panes import Dashboard
from utils.run_folder import read_metrics

HOSTILE = "<b>a</b><img src=x>"
QUICK = ["--model=demo", "--min-size=48", "--pretrained=False", "--plot-every=1"]


@pytest.fixture
def visdom():
    require(find_spec("visdom"), "visdom")


def listens(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def shown(port, env):
    request = json.dumps({"eid": env, "win": None}).encode()
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/win_data", request, 5) as response:
            return json.load(response)
    except OSError:
        return {}


@contextmanager
def server(port, folder):
    command = [sys.executable, ROOT / "utils/dashboard/server.py", str(port), folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == port
        yield process


@contextmanager
def training(tmp_path, *flags):
    """A run that goes on until it is stopped, and the link that it prints."""
    xml = voc_xml([(HOSTILE.replace("<", "&lt;"), 11, 21, 40, 50), ("2024", 41, 1, 70, 30)])
    write_voc(tmp_path / "data", {"a": xml, "b": xml}, {"train": "a", "test": "b"})
    command = [sys.executable, ROOT / "train.py", "train", "--data=data", "--epoch=9999", *QUICK]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen([*command, *flags], stderr=log)
    try:
        link = eventually(lambda: re.search(r"http://\S+", (tmp_path / "log").read_text()))
        yield process, link[0]
    finally:
        process.kill()
        process.wait()


def test_a_live_run_in_chromium(visdom, tmp_path):
    require(sys.version_info >= (3, 12), "Python 3.12, for a visdom that draws offline")
    port, errors, requests = free_port(), [], []
    with chromium_page() as page, training(tmp_path, f"--port={port}", "--env=007") as (_, link):
        from playwright.sync_api import expect

        assert link == f"http://127.0.0.1:{port}/env/007"
        assert not listens(port, "127.0.0.2")  # which a server on every interface would answer
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(link)

        losses = [f"{name}_loss" for name in ("rpn_loc", "rpn_cls", "roi_loc", "roi_cls", "total")]
        drawn = {
            **dict.fromkeys([*losses, "lr", "test mAP"], ".scatterlayer .trace"),
            **dict.fromkeys(["rpn confusion", "roi confusion"], ".heatmaplayer image"),
            **dict.fromkeys(["ground truth", "prediction"], "img[src^='data:image']"),
            **dict.fromkeys(["classes", "log, newest first"], "pre"),
        }
        windows = {t: page.locator(".window", has=page.get_by_text(t, exact=True)) for t in drawn}
        for title, selector in drawn.items():
            expect(windows[title].locator(selector).first).to_be_attached(timeout=60_000)
        expect(windows["classes"]).to_contain_text(HOSTILE)
        expect(windows["roi confusion"]).to_contain_text(HOSTILE)
        expect(windows["log, newest first"]).to_contain_text("test mAP")
        assert not errors
        assert all(url.startswith((f"http://127.0.0.1:{port}/", "data:")) for url in requests)
    eventually(lambda: not listens(port))  # the run was killed, and its server followed


def test_a_killed_server_stops_nothing_and_its_successor_gets_everything(visdom, tmp_path):
    port, metrics = free_port(), tmp_path / "run/metrics.jsonl"
    flags = [f"--port={port}", "--env=x", "--out=run"]
    with server(port, "one") as first, training(tmp_path, *flags) as (process, link):
        assert f":{port}/" in link
        eventually(lambda: "total_loss" in shown(port, "x"))
        first.kill()
        eventually(lambda: "dashboard is down" in (tmp_path / "log").read_text())
        size = metrics.stat().st_size
        eventually(lambda: metrics.stat().st_size > size)
        with server(port, "two"):
            curve = eventually(lambda: shown(port, "x").get("total_loss"))
            assert curve["content"]["data"][0]["x"][0] == 1
        assert process.poll() is None
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_server_that_never_answers_does_not_hold_training(visdom, frcnn, tiny_data, monkeypatch):
    from utils.dashboard import connection

    # If training waited for even one request, this test would take an hour.
    monkeypatch.setattr(connection, "TIMEOUT", 3600)
    monkeypatch.setattr(connection, "LAST_CALL", 0.1)
    monkeypatch.setattr(connection.Connection, "_start_server", lambda self: False)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = f"--port={silent.getsockname()[1]}"
        assert frcnn("train", f"--data={tiny_data}", "--epoch=1", port, *QUICK).code == 0


def test_a_port_that_another_program_has_is_left_to_it(visdom, tmp_path, web_server, caplog):
    with Dashboard("a b/c", web_server[1], tmp_path / "plots") as dashboard:
        for step in range(2500):
            dashboard.plot("loss", step, 1)
        port = int(eventually(lambda: re.search(r":(\d+)/env/a-b-c", caplog.text))[1])
        xs = eventually(lambda: shown(port, "a-b-c").get("loss"))["content"]["data"][0]["x"]
    assert port != web_server[1]
    assert (len(xs) <= 1000, xs[-1]) == (True, 2499)
    assert not listens(port)
    assert "loss" in (tmp_path / "plots/a-b-c.json").read_text()


def test_a_run_starts_its_own_server_when_a_borrowed_one_ends(visdom, tmp_path, monkeypatch):
    monkeypatch.setattr("utils.dashboard.connection.PATIENCE", 0)
    with server(port := free_port(), "one") as first, Dashboard("x", port, tmp_path) as dashboard:
        dashboard.plot("loss", 1, 1)
        eventually(lambda: "loss" in shown(port, "x"))
        first.kill()
        first.wait()
        assert eventually(lambda: "loss" in shown(port, "x"))


def test_without_visdom_training_says_how_to_get_it(frcnn, tiny_data, monkeypatch):
    monkeypatch.setattr(panes, "find_spec", lambda name: None)
    code, _, err = frcnn("train", f"--data={tiny_data}", "--epoch=1", *QUICK)
    assert (code, err.count("pip install visdom")) == (0, 1)


def test_a_resumed_runs_curves_have_no_gap_and_no_double(visdom, frcnn, tiny_data, tmp_path):
    port = free_port()
    frcnn("train", f"--data={tiny_data}", "--out=run", "--epoch=1", "--visdom=False", *QUICK)
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"epoch": 2, "step": 4, "total_loss": 9}\n{"epo')  # as a kill leaves it
    with server(port, "one"):
        frcnn("train", "--out=run", "--resume", "--epoch=2", "--visdom", f"--port={port}")
        assert shown(port, "run")["total_loss"]["content"]["data"][0]["x"] == [1, 2, 3, 4, 5, 6]


def test_finished_runs_are_replayed(visdom, trained_run, tmp_path):
    port, losses = free_port(), [x["total_loss"] for x in read_metrics(trained_run) if "lr" in x]
    command = [sys.executable, ROOT / "train.py", "dashboard", trained_run, trained_run]
    with subprocess.Popen([*command, f"--port={port}"], stderr=subprocess.PIPE, text=True) as run:
        try:
            assert any("/compare/007+007-2" in line for line in run.stderr)
            for env in ("007", "007-2"):
                assert shown(port, env)["total_loss"]["content"]["data"][0]["y"] == losses
            assert subprocess.run([*command, f"--port={port}"]).returncode == 0
        finally:
            run.send_signal(signal.SIGTERM)
    assert not listens(port)
