"""The learner as a process: stopped, killed, reconfigured and replaced."""

import random
import shutil
import signal
import sys

import onnx
import pytest

from headrace_schemas.records import JOURNAL, JournalBranch, JournalRound, PolicyVersion, Rollout, encode
from tests.long.chaos import disk_refused
from tests.long.ledger_agent import Ledger, audit
from tests.support.loop import Loop
from tests.support.waiting import wait_until


def manifests(loop):
    return [part.manifest for part in loop.records(loop.topics.policies, PolicyVersion)]


@pytest.fixture(scope="module")
def crashed(broker, tmp_path_factory):
    """A run whose learner was killed five times, at seeded moments, while two agents went on."""
    folder, moments = tmp_path_factory.mktemp("crashed"), random.Random(7)
    with pytest.MonkeyPatch.context() as patch, Loop(folder, broker.bootstrap_servers) as loop:
        patch.setenv("HEADRACE_STATE_DIR", str(folder / "agent-state"))
        loop.configure(
            training={"min_steps": 200, "replay_ratio": 0.05},
            exploration={"start": 1.0, "end": 0.0, "steps": 1_000_000},
            rollout={"interval_seconds": 0.1},
            checkpoints={"interval_seconds": 0.7},
        )
        loop.start()
        ledgers, before_kills = [Ledger(loop, number) for number in range(2)], []
        for kill in range(5):
            if kill % 2:
                inherited = loop.status().checkpoint_at
                loop.until(lambda status, old=inherited: status.checkpoint_at != old, "a checkpoint on this branch")
            goal = loop.status().updates + moments.randrange(20, 200)
            before_kills.append(loop.until(lambda status, goal=goal: status.updates >= goal, "more updates"))
            loop.kill()
            if kill == 2:
                loop.configure(algorithm={"learning_rate": 5e-4, "n_step": 3}, replay={"priority_exponent": 0.7})
            loop.start()
        for ledger in ledgers:
            assert ledger.child.stop() == 0
        loop.kill()
        yield loop, ledgers, before_kills, loop.run("learn", "--until-idle")


def test_after_sigkills_every_step_is_stored_exactly_once(crashed):
    loop, ledgers, _, status = crashed
    made = sum(ledger.read()[0] for ledger in ledgers)

    assert audit(loop.stored_steps(), ledgers) == made == status["stored"]
    assert status["episodes"] == sum(ledger.read()[0] // 30 for ledger in ledgers)
    assert (status["rejected"], status["lag"], status["branch"]) == (0, 0, 7)


def test_after_sigkills_exploration_and_counters_carry_on(crashed):
    loop, _, before_kills, status = crashed
    levels = [rollout.exploration for rollout in loop.records(loop.topics.rollout, Rollout)]
    published = manifests(loop)

    assert levels == sorted(levels, reverse=True)
    assert status["epsilon"] == levels[-1] == pytest.approx(1 - status["stored"] / 1_000_000)
    assert status["updates"] == pytest.approx(0.05 * status["stored"], abs=1)
    assert [seen.stored for seen in before_kills] == sorted(seen.stored for seen in before_kills)
    assert [manifest.version for manifest in published] == list(range(1, len(published) + 1))
    assert [manifest.updates for manifest in published] == sorted({manifest.updates for manifest in published})


def test_weights_are_rebuilt_bit_for_bit_across_crashes_and_a_change_of_settings(crashed, tmp_path):
    loop, _, _, status = crashed
    journal = loop.records(loop.topics.journal, *JOURNAL)
    parents = [entry.parent for entry in journal if isinstance(entry, JournalBranch) and entry.parent]
    rebuilt, exported, earlier = (tmp_path / f"{name}.onnx" for name in ("rebuilt", "exported", "earlier"))

    loop.run("reproduce", "--version", status["latest_version"], "--output", rebuilt)
    loop.run("export", "--output", exported)
    loop.run("export", "--version", status["latest_version"] - 1, "--output", earlier)

    assert len({parent.branch for parent in parents}) >= 2
    assert rebuilt.read_bytes() == exported.read_bytes() != earlier.read_bytes()


def test_exploration_does_not_restart(loop):
    loop.configure(exploration={"start": 1.0, "end": 0.1, "steps": 1000}, training={"min_steps": 400})
    loop.start()
    loop.send(500)
    loop.until(lambda status: status.updates == 125, "the updates for 500 steps")
    loop.learner.process.send_signal(signal.SIGINT)
    assert loop.learner.process.wait(60) == 0
    wait_until(lambda: loop.status().state == "stopped", "the last status")

    loop.start()
    assert (loop.status().epsilon, loop.status().updates) == (pytest.approx(0.55), 125)
    assert loop.agent().exploration == pytest.approx(0.55)
    loop.send(8, seed=1)
    loop.until(lambda status: status.updates == 127, "updates with no second warm-up")


def test_a_resume_takes_the_new_replay_ratio_says_why_it_waits_and_stops(loop):
    loop.start()
    assert "0 of the 1000 needed" in loop.run("status")["reason"]
    loop.send(1000)
    loop.until(lambda status: status.updates == 250, "the first updates")
    loop.stop()

    loop.configure(training={"replay_ratio": 1.0})
    loop.start()
    waiting = loop.run("status")
    assert (waiting["state"], waiting["updates"]) == ("waiting", 250)
    assert "replay ratio of 1 allows no more" in waiting["reason"]
    loop.send(100, seed=1)
    loop.until(lambda status: status.updates >= 350, "updates at the new ratio")
    loop.stop()
    assert loop.run("status")["updates"] == 350


def test_edits_to_the_settings_apply_while_running_or_are_refused_by_key(loop):
    loop.start()
    loop.send(1000)
    loop.until(lambda status: status.updates == 250, "the first updates")
    good = loop.config.read_text()

    for addition, key in [
        ("[algorithm]\ngamma = 1.5", "algorithm.gamma"),
        ("[algorithm]\nhidden = [8]", "algorithm.hidden"),
        ("[algorithm\n", "line"),
        ('[training]\ndevice = "cuda:99"', "training.device"),
    ]:
        loop.config.write_text(f"{good}\n{addition}\n")
        loop.until(lambda status, key=key: any(key in text and "refused" in text for text in status.alerts), key)

    branch = loop.status().branch
    loop.configure(training={"replay_ratio": 0.5})
    resumed = loop.until(lambda status: status.branch > branch, "the restart")
    assert (resumed.updates, resumed.alerts) == (250, ())
    loop.send(100, seed=1)
    loop.until(lambda status: status.updates == 300, "updates at the new ratio")
    assert "training.replay_ratio: 0.25 -> 0.5" in loop.learner.log.read_text()


def test_a_failing_mirror_stops_nothing_and_its_alert_goes_when_it_is_taken_out(loop, tmp_path):
    (tmp_path / "file").touch()
    loop.configure(checkpoints={"mirrors": [str(tmp_path / "file" / "mirror")], "interval_episodes": 20})
    loop.start()
    loop.send(1000)
    failing = loop.until(lambda status: status.alerts and status.checkpoint_at and status.updates == 250, "the alert")
    assert "checkpoints are failing in" in failing.alerts[0]

    loop.configure(checkpoints={"mirrors": []})
    assert loop.until(lambda status: status.branch > failing.branch, "the restart").alerts == ()


def test_a_second_learner_fences_the_first(loop, tmp_path):
    first = loop.start()
    assert "a learner is running in" in loop.refusal("learn")

    with Loop(tmp_path / "elsewhere", loop.cluster.bootstrap_servers, loop.topics.name) as rival:
        rival.start()
        wait_until(lambda: not first.running, "the first learner to find that it is fenced")
        rival.send(1000)
        rival.until(lambda status: status.updates == 250, "the second learner to train")

    assert first.process.returncode == 1
    assert "another learner (branch 2) has taken over" in first.last_lines()
    epochs = [rollout.epoch for rollout in loop.records(loop.topics.rollout, Rollout)]
    assert epochs == sorted(epochs)


@pytest.mark.skipif(sys.platform != "linux", reason="the full disk needs prlimit")
def test_a_learner_that_keeps_restarting_does_not_fence_its_replacement(loop, tmp_path):
    broken = loop.start()
    with disk_refused(broken), Loop(tmp_path / "elsewhere", loop.cluster.bootstrap_servers, loop.topics.name) as new:
        loop.send(1000)
        loop.until(lambda status: status.reason == "paused by a fault", "the full disk")
        new.start()
        wait_until(lambda: not broken.running, "the broken learner to give way")
        new.until(lambda status: status.updates == 250, "the replacement to train")
        new.stop()


def test_with_every_topic_deleted_it_makes_them_again_and_repeats_no_version(loop):
    loop.configure(rollout={"interval_seconds": 0}, checkpoints={"interval_episodes": 20})
    loop.start()
    agent = loop.agent()
    loop.send(1000)
    loop.until(lambda status: status.checkpoint_at, "a checkpoint")
    loop.send(400, seed=1)
    before = loop.until(lambda status: status.updates == 350, "versions that no checkpoint knows of")

    admin = loop.cluster.admin()
    names = [name for name in admin.list_topics(timeout=30).topics if name.startswith(loop.topics.name)]
    for future in admin.delete_topics(names).values():
        future.result()
    loop.until(lambda status: status.branch > before.branch and status.live_version, "the restart")
    loop.send(100, seed=2)
    after = loop.until(lambda status: status.updates == 375, "training to go on")

    assert after.stored == 1500
    assert min(manifest.version for manifest in manifests(loop)) > before.latest_version + 1
    wait_until(lambda: agent.version >= after.live_version, "the running agent to follow")


def test_with_its_disk_gone_it_resumes_from_a_mirror_and_never_publishes_older_weights(loop, tmp_path):
    mirror = tmp_path / "mirror"
    loop.configure(checkpoints={"mirrors": [str(mirror)]}, rollout={"interval_seconds": 0})
    loop.start()
    loop.send(1000)
    loop.until(lambda status: status.updates == 250, "the first updates")
    loop.stop()
    loop.send(200, seed=1)

    shutil.rmtree(loop.settings.data_dir)
    status = loop.run("learn", "--until-idle")
    journal = loop.records(loop.topics.journal, *JOURNAL)
    assert (status["stored"], status["updates"]) == (1200, 300)
    assert sum(entry.updates for entry in journal if isinstance(entry, JournalRound)) == 300

    shutil.rmtree(loop.settings.data_dir)
    shutil.rmtree(mirror)
    mirror.write_text("a file, so nothing can be listed or written under it")
    assert "take it out of checkpoints.mirrors" in loop.refusal("learn", "--until-idle")

    mirror.unlink()
    assert "no mirror shows one" in loop.refusal("learn", "--until-idle")

    # A stray copy of the untrained first version must not pass for the latest.
    loop.produce(loop.topics.policies, [encode(loop.records(loop.topics.policies, PolicyVersion)[0])], key=b"1/0")
    loop.configure(checkpoints={"mirrors": []})
    loop.send(100, seed=2)
    afresh = loop.run("learn", "--until-idle")
    assert afresh["updates"] == 325
    assert "starts afresh" in afresh["alerts"][0]
    by_version = {manifest.version: manifest.updates for manifest in manifests(loop)}
    served = [by_version[rollout.live.version] for rollout in loop.records(loop.topics.rollout, Rollout)]
    assert served == sorted(served)


def test_restore_rolls_the_fleet_back_under_a_new_version_number(loop, tmp_path):
    loop.configure(checkpoints={"interval_episodes": 20})
    loop.start()
    loop.send(1000)
    loop.until(lambda status: status.updates == 250 and status.checkpoint_at, "a checkpoint by episode count")
    assert "stop it first" in loop.refusal("checkpoints restore", "--episode", 20)
    loop.stop()
    loop.run("export", "--output", tmp_path / "then.onnx")
    loop.send(1000, seed=1)
    later = loop.run("learn", "--until-idle")

    restored = loop.run("checkpoints restore", "--episode", 25)
    loop.configure(training={"replay_ratio": 0.0})
    after = loop.run("learn", "--until-idle")
    loop.run("export", "--output", tmp_path / "now.onnx")

    assert (restored["episodes"], restored["updates"]) == (20, 250)
    assert (after["stored"], after["updates"], after["live_version"]) == (2000, 250, later["live_version"] + 1)
    assert onnx.load(tmp_path / "now.onnx").graph == onnx.load(tmp_path / "then.onnx").graph
    assert after["repair_from"] is not None
    assert all(row["problem"] is None for row in loop.run("checkpoints verify")["checkpoints"])


def test_the_learner_stops_cleanly_while_kafka_is_down(own_broker, tmp_path):
    with Loop(tmp_path, own_broker.bootstrap_servers) as loop:
        loop.start()
        loop.send(1000)
        loop.until(lambda status: status.updates == 250, "the first updates")
        own_broker.stop()
        loop.stop()
        own_broker.start()
        status = loop.run("learn", "--until-idle")

    assert (status["stored"], status["updates"]) == (1000, 250)
