"""Routes to the kernels, and recovery from CUDA faults. Loads without torch."""

import collections
import os
import re

import pytest

_SHOWN_FAILURES = 14
_KEPT_BYTES = 1 << 29


def pytest_addoption(parser):
    group = parser.getgroup("gpu")
    group.addoption("--random-problems", type=int, default=60, help="count for each route and type")
    group.addoption("--random-seed", type=int, default=0, help="seed of the first random problem")


def pytest_configure(config):
    config.addinivalue_line("markers", "sanitizer: the short subset to run under compute-sanitizer")


def pytest_generate_tests(metafunc):
    if "random_seed" in metafunc.fixturenames:
        first, count = map(metafunc.config.getoption, ("--random-seed", "--random-problems"))
        metafunc.parametrize("random_seed", range(first, first + count))


@pytest.fixture(scope="session")
def fault_log(tmp_path_factory):
    """A folder that all workers of one run share."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cuda-faults"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture
def open_route(fault_log):
    """Opens a route by name, such as `via_gen-f16`."""
    from .harness import Route

    def opener(name, kernel=None, split=None):
        return Route(name, fault_log, kernel, split)

    return opener


@pytest.fixture(
    params=[
        "via_gen-f16",
        "via_gen-bf16",
        "via_bert-f16",
        "via_bert-bf16",
        "via_sm75-f16",
        "via_decode-bf16",
    ]
)
def route(request, open_route):
    return open_route(request.param)


@pytest.fixture(params=["via_gen-int8", "via_bert-int8", "via_sm75-int8"])
def int8_route(request, open_route):
    return open_route(request.param)


@pytest.fixture(
    params=[
        "via_gen-e4m3",
        "via_gen-bf16_e4m3",
        "via_gen-f16_e2m1",
        "via_gen-int8_e4m3",
        "via_gen-bf16_fly",
        "via_decode-e4m3",
        "via_decode-f16_e4m3",
        "via_decode-bf16_e2m1",
    ]
)
def quantised_route(request, open_route):
    return open_route(request.param)


@pytest.fixture(autouse=True)
def _retire_after_fault(request):
    """A fault spoils the process for good: end it, and xdist starts another worker."""
    from .device import is_lost

    yield
    if is_lost():
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        request.session.shouldfail = "the CUDA context is lost: run with -n to go on after a fault"


@pytest.fixture(autouse=True)
def _return_memory():
    """The workers share one GPU, which cannot hold the peak of each for good."""
    from .device import torch

    if torch.cuda.memory_reserved() > _KEPT_BYTES:
        torch.cuda.empty_cache()


def pytest_terminal_summary(terminalreporter):
    """Ends the log with one message for each test function and route that failed."""
    groups = collections.defaultdict(list)
    for report in terminalreporter.getreports("failed"):
        name = re.search(r"gpu/test_\w+\.py::(\w+)(?:.*(via_[a-z0-9]+-[a-z0-9_]+))?", report.nodeid)
        if name and report.when == "call":
            groups[" ".join(filter(None, name.groups()))].append(report)
    if groups:
        terminalreporter.section("failures by test and route")
    for reports in list(groups.values())[:_SHOWN_FAILURES]:
        crash = getattr(reports[0].longrepr, "reprcrash", None)
        message = (crash.message if crash else reports[0].longreprtext).partition("\n")[0]
        terminalreporter.line(f"{reports[0].nodeid.partition('::')[2]}: {message[:450]}")
    if groups:
        terminalreporter.line(", ".join(f"{name} x{len(own)}" for name, own in groups.items()))
