import pytest
from live_job import LiveJob, small_recipe
from namespaces import Namespace
from site_rig import Site


@pytest.fixture
def namespace():
    made = []

    def make(*kinds, within=None):
        made.append(Namespace(kinds, within))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture
def job(tmp_path):
    with LiveJob(tmp_path, small_recipe(tmp_path, shards=4)) as job:
        yield job


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site
