"""Headless Chromium."""

import html
import os
import re
import shutil
import subprocess
import tempfile

import pytest

_QUIET = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"


def render(address, *flags):
    """The page's markup once its scripts have run."""
    browser = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if browser is None:
        pytest.fail("there is no browser: run scripts/chromium.sh")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [browser, "--headless", "--disable-gpu", *_QUIET.split(), f"--user-data-dir={profile}", *flags]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--virtual-time-budget=2000"]
        command += ["--no-sandbox"] if os.geteuid() == 0 else []
        return subprocess.run([*command, "--dump-dom", address], capture_output=True, text=True, timeout=120).stdout


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())
