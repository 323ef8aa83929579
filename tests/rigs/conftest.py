import subprocess

import pytest
from live_job import LiveJob, small_recipe
from site_rig import Site


class Namespace:
    """Lives as long as the process that holds it, so nothing is left on the machine."""

    def __init__(self, kinds, within=None):
        user = within.enter if within else ["unshare", "--map-root-user"]
        words = [*user, "unshare", *kinds, "sh", "-c", "echo ready; exec cat"]
        self.holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline() == b"ready\n"
        self.pid = self.holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--user", "--preserve-credentials", *kinds]

    def run(self, script):
        words = [*self.enter, "sh", "-ec", f"PATH=$PATH:/usr/sbin:/sbin\n{script}"]
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout

    def close(self):
        self.holder.communicate()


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
