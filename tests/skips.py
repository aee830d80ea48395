"""A skip whose reason is not listed here is a failure, so that a test cannot stop running unnoticed."""

import pytest

REASONS = {
    "libtpu is not installed": "It is built for x86-64 Linux only, and some registries do not serve it.",
    "mounting is not permitted here": "A disk that really fills is a tmpfs, which only root may mount.",
    "the public samples are not beside the checkout": "They are other people's data, and are not in the repository.",
    "the GPU compiler is for Linux": "NVIDIA and JAX build it for no other system.",
    "reads /proc": "Only Linux has it.",
}


def fail_unless_listed(report):
    if report.skipped:
        reason = report.longrepr[-1].removeprefix("Skipped: ") if isinstance(report.longrepr, tuple) else "xfail"
        if reason not in REASONS:
            report.outcome = "failed"
            report.longrepr = f"This skip is not listed in tests/skips.py: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unless_listed((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_unless_listed((yield))
