import functools
import os

import pytest
from hypothesis import HealthCheck, settings

from scatterops._kernels import cache, replay
from scatterops._kernels.cpu import ascent, launching
from scatterops._kernels.cpu import device as host

from .libraries import LIBRARIES, require

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("FUZZ_CASES", "25")),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=list(LIBRARIES))
def library(request):
    """Every library on every device."""
    return require(request.param)


@pytest.fixture(params=["numpy", "numba"])
def device(request):
    """One library for each device, for tests of the kernels themselves."""
    return require(request.param)


@pytest.fixture
def gpu():
    return require("numba")


@pytest.fixture(params=["torch", "torch_cuda"])
def torch_device(request):
    return require(request.param).device


@pytest.fixture(autouse=True)
def _plan_afresh(monkeypatch):
    """So that the path of a call depends on neither the clock nor an earlier test."""
    replay.plans_for.cache_clear()
    monkeypatch.setattr(replay, "SECONDS_FOR_A_PLAN", 0)
    monkeypatch.setattr(replay.Plans, "booked_until", 0)


@pytest.fixture
def as_if_unsorted(monkeypatch):
    """An index that ascends takes the path of any other."""
    monkeypatch.setattr(ascent, "is_worth_knowing", lambda *_: False)


@pytest.fixture
def without_tables(monkeypatch):
    """`propagate` sorts a plain index, however small the call or narrow its rows."""
    monkeypatch.setattr(host.HostDevice, "reduce_sources_unsorted", lambda *_: False)


@pytest.fixture
def tune(monkeypatch):
    """Sets the tuning whatever the processor is. Plans that were made before are out of reach meanwhile."""

    def use(tuning):
        for module in (host, launching):
            monkeypatch.setattr(module, "tuning", lambda: tuning)
        monkeypatch.setattr(replay, "plans_for", functools.cache(lambda *kind: replay.Plans()))

    return use


@pytest.fixture
def tune_apart(monkeypatch, tune):
    """For a test that alters kernels. None is stored, and a tuning that no other test has keeps them to itself."""
    monkeypatch.setattr(cache, "cached", lambda kernel, signature, context, build: build())
    return tune
