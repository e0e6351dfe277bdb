import pytest
from beds.jobs import Project


@pytest.fixture
def project(local, tmp_path):
    return Project(local, tmp_path)
