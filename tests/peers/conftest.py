import pytest
from browser import chromium
from live_job import small_recipe


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def endless_recipe(tmp_path_factory):
    return small_recipe(tmp_path_factory.mktemp("recipe"), shards=3)
