import shutil
import subprocess

import pytest

from headrace_schemas.records import PolicyVersion


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_version_names_the_commit_of_the_checkout_that_holds_the_settings(loop):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=loop.folder, text=True).strip()

    git("init", "--quiet")
    git("commit", "--quiet", "--allow-empty", "--message", "Start")
    loop.run("learn", "--until-idle")

    (part,) = loop.records(loop.topics.policies, PolicyVersion)
    assert part.manifest.git_commit == git("rev-parse", "HEAD")
