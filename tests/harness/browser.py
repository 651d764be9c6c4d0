"""Headless Chromium."""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager

import pytest

from harness import wait_for

_QUIET = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


@contextmanager
def _command():
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if browser is None:
        pytest.fail("there is no browser: run scripts/chromium.sh")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [browser, "--headless", "--disable-gpu", *_QUIET.split(), f"--user-data-dir={profile}"]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield command + (["--no-sandbox"] if os.geteuid() == 0 else [])


def render(address):
    """The page's markup once its scripts have run and its requests have ended."""
    with _command() as command:
        command += ["--virtual-time-budget=2000", "--dump-dom", address]
        return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout


@contextmanager
def tab(address):
    """Keep the page open, and yield a function that gives its text of the moment."""
    # DevTools reads requests from descriptor 3 and answers on 4, as JSON that ends in a NUL.
    wired = ["sh", "-c", 'exec "$@" --remote-debugging-pipe 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with _command() as command, subprocess.Popen([*wired, *command, address], **pipes) as browser:

        def ask(method, params, **session):
            browser.stdin.write(json.dumps({"id": 1, "method": method, "params": params, **session}).encode() + b"\0")
            browser.stdin.flush()
            while "id" not in (message := json.loads(b"".join(iter(lambda: browser.stdout.read(1) or b"\0", b"\0")))):
                pass
            return message.get("result", {})

        def text():
            answer = ask("Runtime.evaluate", {"expression": "document.documentElement.outerHTML"}, **session)
            return text_of(answer.get("result", {}).get("value", ""))

        try:
            pages = wait_for(lambda: ask("Target.getTargets", {"filter": [{"type": "page"}]})["targetInfos"], "a tab")
            session = ask("Target.attachToTarget", {"targetId": pages[0]["targetId"], "flatten": True})
            yield text
        finally:
            browser.terminate()


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())
