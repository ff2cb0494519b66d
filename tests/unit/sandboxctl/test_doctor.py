import pytest

from sandboxctl.doctor.network import landlock_finding


@pytest.mark.parametrize(
    ("version", "verdict", "text"),
    [(0, "note", "has none"), (2, "note", "only version 2"), (3, "ok", "has version 3")],
)
def test_it_warns_of_a_kernel_whose_landlock_is_too_old(version, verdict, text):
    finding = landlock_finding(version, "a")
    assert finding.verdict == verdict
    assert text in finding.detail
