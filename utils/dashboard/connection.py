"""Getting panes to a visdom server from a thread of their own, so that training never waits."""

import logging
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import visdom

from utils.messages import first_line, log

HOST = "127.0.0.1"
TIMEOUT = 5  # seconds for one request
RETRY = 2  # seconds between attempts to reach a server that is down
PATIENCE = 30  # seconds without a borrowed server, before the run starts its own
LAST_CALL = 8  # seconds that the end of a run gives its last panes

Pane = Callable[[Any], object]  # draws a whole pane with a visdom client


class _Client(visdom.Visdom):
    def _handle_post(self, url: str, data: str | None = None) -> str:
        # The stock client waits for ever, takes an error page for success, and would send
        # the pictures through a proxy.
        self.session.trust_env = False
        response = self.session.post(url, data=data or {}, timeout=TIMEOUT, allow_redirects=False)
        response.raise_for_status()
        return response.text

    def has_pane(self, name: str) -> str:
        """The server's own answer, true or false. `win_exists` would print a failure to stdout."""
        return self._win_exists_wrap(name)


class Connection:
    """Holds the newest state of each pane. A server that comes back gets all of them again."""

    def __init__(self, env: str, port: int, folder: Path) -> None:
        logging.getLogger("visdom").setLevel(logging.CRITICAL)
        self.env = env
        self.port, self.folder = port, folder
        self.panes: dict[str, Pane] = {}
        self.sent: dict[str, Pane] = {}
        self.client: _Client | None = None
        self.server: subprocess.Popen[str] | None = None
        self.closing = self.lost = False
        self.wake = threading.Event()
        self.thread = threading.Thread(target=self._keep_sending, daemon=True)
        self.thread.start()

    def show(self, name: str, pane: Pane) -> None:
        self.panes[name] = pane
        self.wake.set()

    def wait_until_sent(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self.sent != self.panes and self.thread.is_alive() and time.monotonic() < deadline:
            time.sleep(0.05)
        return self.sent == self.panes

    def close(self) -> None:
        self.closing = True
        self.wake.set()
        self.thread.join(0 if self.lost else LAST_CALL)
        if self.server:
            self.server.terminate()
            try:
                self.server.communicate(timeout=TIMEOUT)
            except subprocess.TimeoutExpired:
                self.server.kill()
                self.server.communicate()

    def _keep_sending(self) -> None:
        if not self._find_server():
            return
        last_round, reached = False, time.monotonic()
        while not last_round:
            self.wake.wait(RETRY)
            self.wake.clear()
            last_round = self.closing
            try:
                self._send()
                self.lost, reached = False, time.monotonic()
            except Exception as error:  # whatever becomes of the server, training goes on
                if not self.lost:
                    log.warning(f"The dashboard is down ({first_line(error)}); training goes on")
                self.lost = True
                self.sent.clear()
                # A borrowed server may have been another run's, and have ended with it.
                if not self.server and time.monotonic() - reached > PATIENCE:
                    self._find_server()

    def _find_server(self) -> bool:
        if found := self._answers() or (not self.closing and self._start_server()):
            until = " (until this command ends)" if self.server else ""
            log.info(f"Dashboard{until}: http://{HOST}:{self.port}/env/{self.env}")
        elif not self.closing:
            log.warning(f"visdom does not start on port {self.port}; try another --port")
        return found

    def _connect(self) -> _Client:
        if not self.client:
            options = {"raise_exceptions": True, "use_incoming_socket": False}
            self.client = _Client(f"http://{HOST}", port=self.port, env=self.env, **options)
        return self.client

    def _answers(self) -> bool:
        """Whether visdom, and not some other program, is on the port."""
        try:
            return self._connect().has_pane("") == "false"
        except Exception:
            return False

    def _start_server(self) -> bool:
        self.client = None
        script = Path(__file__).with_name("server.py")
        command = [sys.executable, "-P", str(script), str(self.port), str(self.folder)]
        pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
        # In a session of its own, Ctrl-C does not end it before the run has sent its last panes.
        self.server = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=quiet, text=True, start_new_session=True
        )
        for line in self.server.stdout or ():
            if line.strip().isdigit():  # the server moves on from a port that is taken
                self.port = int(line)
                return True
        return False

    def _send(self) -> None:
        client = self._connect()
        if self.sent and client.has_pane(next(iter(self.sent))) != "true":
            self.sent.clear()  # the server was restarted
        for name, pane in list(self.panes.items()):
            if self.sent.get(name) is not pane:
                pane(client)
                self.sent[name] = pane
