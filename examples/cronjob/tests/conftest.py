from typing import Any

import pytest
from cronjob.main import operator


@pytest.fixture(scope="session")
def envtest_crds() -> list[Any]:
    """Installed before the garbage collector starts, which is slow to notice a new kind."""
    return operator.definitions()
