import functools

import pytest

from tests.checkpoint.published import publish


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """Tests share these folders, and must copy one to change it."""
    return functools.cache(lambda kind: publish(tmp_path_factory.mktemp("published"), kind))
