from harness.fixtures import local, started, trail  # noqa: F401
