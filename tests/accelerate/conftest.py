from pathlib import Path

import pytest
from harness.launches import Launches


@pytest.fixture(scope="session")
def launches(request, tmp_path_factory):
    return Launches(Path(__file__).with_name("cases.py"), request, tmp_path_factory)


@pytest.fixture(scope="module")
def results(request, launches):
    """Those of the module's `launched`, by case and rank."""
    by_size = launches.results(request.module.__name__)
    return {name: ranks for named in by_size.values() for name, ranks in named.items()}
