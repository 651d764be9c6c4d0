"""The demo that the README shows."""

import re
import subprocess
import sys

from harness import ROOT


def test_the_demo_learns_through_its_three_events():
    demo = subprocess.run(
        [sys.executable, ROOT / "examples" / "gpt" / "demo.py"], capture_output=True, text=True, timeout=300
    )
    assert demo.returncode == 0, demo.stdout + demo.stderr

    costs = re.findall(r"^(\w+ a \w+) +[\d.]+ s +(\d+)$", demo.stdout, re.MULTILINE)
    assert [event for event, _ in costs] == ["kill a worker", "remove a pod", "add a pod"], demo.stdout
    assert [int(redone) for _, redone in costs[1:]] == [0, 0], demo.stdout
    first, last = map(float, re.search(r"fell from (\S+) to (\S+) in", demo.stdout).groups())
    assert last < first - 0.5
