import pytest
from live_job import LiveJob, small_recipe
from namespaces import Namespace
from site_rig import Site


def namespaces():
    made = []

    def make(*kinds, within=None):
        made.append(Namespace(kinds, within))
        return made[-1]

    yield make
    for each in made:
        each.close()


namespace = pytest.fixture(namespaces, name="namespace")
lasting_namespace = pytest.fixture(namespaces, name="lasting_namespace", scope="module")


@pytest.fixture
def job(tmp_path):
    with LiveJob(tmp_path, small_recipe(tmp_path, shards=4)) as job:
        yield job


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site
