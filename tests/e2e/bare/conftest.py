"""These tests share one cluster, where nothing is installed but what a test brings.

test_install.py must come last, since it takes the CRDs away.
"""

import pytest

from envtest import Cluster
from envtest.plugin import running
from sandboxctl.local.product import load_control_image


@pytest.fixture(scope="package")
def real_cluster():
    """The plugin's would idle until the last test of the run."""
    with running(Cluster("real"), load_control_image) as cluster:
        yield cluster
