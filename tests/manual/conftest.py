from harness.fixtures import local, run, script, started, trail  # noqa: F401
