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
def zero_stage():
    """A test that is parametrized by this name runs at those stages."""
    return "auto"


@pytest.fixture
def job(tmp_path, zero_stage):
    with LiveJob(tmp_path, small_recipe(tmp_path, shards=4) | {"zero_stage": zero_stage}) as job:
        yield job


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path) as site:
        yield site
