import json
import socket
import subprocess
import sys
from http.client import HTTPConnection

from tests.support.scripts import run_script
from tests.support.waiting import wait_until

APPLICATION = """
import json, os
from headrace_agents import Agent

agent = Agent({name!r}, {servers!r})
agent.episode([0, 0, 0, 0]).record(0, [0, 0, 0, 0], -1)

def application(environ, respond):
    episode = agent.episode([1, 0, 0, 0])
    action = episode.act()
    episode.observe([0, 0, 0, 0], int(environ["QUERY_STRING"]), terminated=True)
    respond("200 OK", [])
    return [json.dumps([os.getpid(), episode.version, action]).encode()]
"""


def test_preloaded_gunicorn_workers_act_follow_swaps_and_deliver(stand_in, tmp_path):
    source = APPLICATION.format(name=stand_in.topics.name, servers=stand_in.cluster.bootstrap_servers)
    (tmp_path / "service.py").write_text(source)
    with socket.create_server(("127.0.0.1", 0)) as listener, (tmp_path / "log").open("w") as log:
        options = ["--preload", "--workers=2", "--no-control-socket", f"--bind=fd://{listener.fileno()}"]
        command = [sys.executable, "-m", "gunicorn", *options, "service"]
        server = subprocess.Popen(command, cwd=tmp_path, stderr=log, pass_fds=[listener.fileno()])
        answers = []

        def both_workers_serve(version):
            connection = HTTPConnection(*listener.getsockname(), timeout=60)
            connection.request("GET", f"/?{len(answers)}")
            answers.append(json.load(connection.getresponse()))
            connection.close()
            return len({pid for pid, served, _ in answers if served == version}) == 2

        try:
            wait_until(lambda: both_workers_serve(1), "both workers")
            stand_in.publish()
            wait_until(lambda: both_workers_serve(2), "both workers to swap")
            server.terminate()
            assert server.wait(60) == 0
        finally:
            server.kill()
            server.wait()

    assert all(action == version % 3 for _, version, action in answers)
    assert sorted(stand_in.steps()["reward"]) == list(range(-1, len(answers)))
    assert len({(batch.producer_id, batch.agent) for batch in stand_in.batches()}) == 3
    output = (tmp_path / "log").read_text()
    assert all("[INFO]" in line for line in output.splitlines()), output


def test_forked_multiprocessing_workers_deliver_and_explore_apart(stand_in):
    stand_in.publish(exploration=1.0)
    source = """
        import multiprocessing
        agent = connect(seed=0)
        record(agent, [-1])
        def work(number):
            episode = agent.episode([0, 0, 0, 0])
            for _ in range(50):
                episode.act()
                episode.observe([0, 0, 0, 0], number)
        workers = [multiprocessing.get_context("fork").Process(target=work, args=[n]) for n in range(3)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
            assert worker.exitcode == 0
        record(agent, [-2])
    """
    run_script(stand_in, source)
    steps = stand_in.steps()
    assert sorted(steps["reward"]) == [-2, -1, *sorted([0, 1, 2] * 50)]
    assert len({tuple(steps["action"][steps["reward"] == number]) for number in range(3)}) == 3
