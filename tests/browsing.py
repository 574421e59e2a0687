"""Driving the review app in Chromium."""

import socket
import subprocess
import sys
import time

# The board takes no decision this soon after the last one.
PAUSE_MS = 420


class Server:
    def __init__(self, run, program=None):
        self.program = program or ["m40clean", "review", run, "--port"]
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        command = [sys.executable, "-m", *self.program, str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            assert self.process.poll() is None
            time.sleep(0.1)
        raise TimeoutError("the app did not start")

    def kill(self, *exception):
        self.process.kill()
        self.process.wait()

    __enter__, __exit__ = start, kill


class Person:
    def __init__(self, browser, server, name):
        self.page = browser.new_context(viewport={"width": 1366, "height": 768}).new_page()
        self.url, self.name, self.board = server.url, name, self.page.locator(".board")

    def visit(self, path, board=True):
        self.page.goto(f"{self.url}/{path}?annotator={self.name}")
        if board:
            self.page.locator(".board[data-state=ready]").wait_for()

    def text(self):
        return self.board.inner_text()

    def press(self, *keys):
        """Press keys, of which the last is sent to the server, and wait for the next screen."""
        self.act(lambda: [self.page.keyboard.press(key) for key in keys])

    def click(self, text):
        self.act(self.page.get_by_text(text, exact=True).click)

    def act(self, action):
        token = self.board.get_attribute("data-token")
        self.page.wait_for_timeout(PAUSE_MS)
        action()
        self.page.locator(f".board[data-state=ready]:not([data-token='{token}'])").wait_for()
