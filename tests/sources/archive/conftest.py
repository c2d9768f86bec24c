import pytest
from sources.archive.packing import Shown


@pytest.fixture
def shown(cluster):
    return Shown(cluster)
