import pytest

from hack.generate import ROOT, generated_files

FILES = generated_files()


@pytest.mark.parametrize("name", FILES)
def test_generated_files_are_up_to_date(name):
    is_current = (ROOT / name).read_text() == FILES[name]
    assert is_current, "run `make generate`"
