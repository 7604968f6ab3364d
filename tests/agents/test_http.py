"""`headrace serve`, as a process."""

import asyncio
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import pytest
from openapi_spec_validator import validate
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from headrace_agents.http.app import MAX_BODY_BYTES, App
from headrace_agents.http.endpoints import Replica
from headrace_infra import telemetry
from headrace_infra.kafka import Cluster
from tests.support.loop import HEADRACE, Loop
from tests.support.publisher import StandIn, read_topic
from tests.support.waiting import wait_until

A = [1, 0, 0, 0]
TOKEN = "a-token-for-this-test"


@pytest.fixture
def stand_in(cluster):
    with StandIn(cluster, decision_exploration=0.0) as made:
        yield made


@contextmanager
def serving(stand_in, folder, *variables):
    with Loop(folder, stand_in.cluster.bootstrap_servers, stand_in.topics.name) as loop:
        loop.configure(rewards={"window_seconds": 60})
        command = ["env", f"HEADRACE_STATE_DIR={folder}", *variables, *HEADRACE, "serve", loop.config, "--port", 0]
        child = loop.spawn("serve", command)
        address = wait_until(
            lambda: re.search(r"listening on (http://[\d.:]+)", child.log.read_text()), child.last_lines
        )[1]
        with httpx.Client(base_url=address, trust_env=False, timeout=30) as client:
            client.child = child
            yield client


def test_a_baseline_answers_at_once_and_a_request_that_it_fails_on_fails_alone(stand_in, tmp_path):
    (tmp_path / "shop.py").write_text("def rule(seen):\n    return 0 if seen[0] is None else 1 // seen[0]\n")
    variables = "HEADRACE_ROLLOUT__BASELINE=shop:rule", "HEADRACE_ROLLOUT__BASELINE_EXPLORATION=0"
    with serving(stand_in, tmp_path, *variables) as client, ThreadPoolExecutor(16) as pool:
        assert until_ready(client)["version"] == 0
        bodies = [{"observation": [first, 0, 0, 0]} for first in [1, 0, None] * 30]
        answers = [answer.json() for answer in pool.map(lambda body: client.post("/decide", json=body), bodies)]
        assert [answer.get("action") for answer in answers] == [1, None, 0] * 30
        assert "the baseline raised ZeroDivisionError" in answers[1]["error"]
        assert client.child.stop() == 0
        assert sum(len(message.decisions) for message in stand_in.events()) == 60


def until_ready(client):
    return wait_until(lambda: (answer := client.get("/ready")).is_success and answer.json(), client.child.last_lines)


@pytest.fixture(scope="module")
def client(broker, tmp_path_factory):
    """Shared by tests that do not look at the topic."""
    with StandIn(Cluster(broker.bootstrap_servers), decision_exploration=0.0) as stand_in:
        stand_in.publish()
        with serving(stand_in, tmp_path_factory.mktemp("serve")) as made:
            until_ready(made)
            yield made


def test_it_is_healthy_at_once_ready_with_a_policy_and_drains_on_sigterm(stand_in, tmp_path):
    with serving(stand_in, tmp_path) as client:
        assert client.base_url.host == "127.0.0.1"
        assert [client.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
        assert client.post("/decide", json={"observation": A}).headers["Retry-After"] == "1"
        stand_in.publish()
        assert until_ready(client) == {"version": 1, "waiting": 0, "lost": 0}

        one = client.post("/decide?wait=true", json={"observation": A, "id": 7, "episode_id": "u"})
        assert one.json() == {"id": "7", "action": 1, "probability": 1, "version": 1}
        assert len(stand_in.events()) == 1
        many = client.post("/decide/batch", json={"decisions": [{"observation": A}, {"observation": [0, 1, 0, 0]}]})
        assert [decision["action"] for decision in many.json()["decisions"]] == [1, 2]
        posts = {
            "/reward": {"decision_id": 7, "reward": 1, "sender": "shop"},
            "/reward/batch": {"rewards": [{"decision_id": "7", "reward": 2, "reward_id": "b"}]},
            "/applied": {"decision_id": 7, "action": 0},
            "/end": {"episode_id": "u"},
        }
        assert [client.post(path, json=body).status_code for path, body in posts.items()] == [202] * 4

        # A request that is half sent when the signal comes is still answered, and its reward sent.
        body = b'{"decision_id": 7, "reward": 4}'
        with socket.create_connection(("127.0.0.1", client.base_url.port), 30) as slow:
            slow.sendall(
                b"POST /reward HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
            )
            assert b"100 Continue" in slow.recv(1000)
            client.child.process.terminate()
            wait_until(lambda: refuses(client), "the port to close")
            slow.sendall(body)
            assert b"202 Accepted" in slow.recv(1000)
        assert client.child.process.wait(30) == 0

    events = stand_in.events()
    assert sum(len(message.decisions) for message in events) == 3
    outcomes = [(outcome.reward, outcome.sender) for message in events for outcome in message.outcomes]
    assert outcomes == [(1, "shop"), (2, None), (None, None), (4, None)]
    assert sum(len(message.endings) for message in events) == 1


def refuses(client):
    try:
        client.get("/health")
    except httpx.TransportError:
        return True
    return False


@pytest.mark.parametrize(
    ("path", "body", "status", "field"),
    [
        ("/decide", b"{", 400, "body"),
        ("/decide", b"", 400, "body"),
        ("/decide", b'{"observation": [NaN, 0, 0, 0]}', 400, "body"),
        ("/decide", b'{"id": "\xff", "observation": 1}', 400, "body"),
        ("/decide", b'{"observation": ' + b"[" * 100_000, 400, "body"),
        ("/decide", [], 422, "body"),
        ("/decide", {}, 422, "observation"),
        ("/decide", {"observation": [1, 2]}, 422, "observation"),
        ("/decide", {"observation": ["1", 0, 0, 0]}, 422, "observation"),
        ("/decide", {"observation": [None, 0, 0, 0]}, 422, "observation"),
        ("/decide", {"observation": [1e300, 0, 0, 0]}, 422, "observation"),
        ("/decide", {"observation": [10**30, 0, 0, 0]}, 422, "observation"),
        ("/decide", {"observation": A, "episode": 1}, 422, "episode"),
        ("/decide", {"observation": A, "id": 1.5}, 422, "id"),
        ("/decide", {"observation": A, "mask": [0, 0, 0]}, 422, "mask"),
        ("/decide?wiat=true", {"observation": A}, 422, "wiat"),
        ("/decide/batch", {"decisions": [{"observation": A}, {"observation": 1}]}, 422, "decisions[1].observation"),
        ("/decide/batch", {"decisions": [{"observation": A}, {}]}, 422, "decisions[1].observation"),
        ("/decide/batch", {"decisions": [{"observation": A}] * 1001}, 422, "decisions"),
        ("/reward", {"decision_id": 1, "reward": "1"}, 422, "reward"),
        ("/reward", {"decision_id": "", "reward": 1}, 422, "decision_id"),
        ("/reward/batch", {"rewards": [{"decision_id": 1, "reward": 1e16}]}, 422, "rewards[0].reward"),
        ("/applied", {"decision_id": 1, "action": 9}, 422, "action"),
        ("/end", {"episode_id": 1, "truncated": "yes"}, 422, "truncated"),
        ("/absent", {}, 404, None),
        ("/health", {}, 405, None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_names_its_field(client, path, body, status, field):
    answer = client.post(path, content=body) if isinstance(body, bytes) else client.post(path, json=body)
    assert (answer.status_code, answer.json()["field"]) == (status, field)
    assert answer.json()["error"].startswith(field or "")


def test_a_body_past_the_limit_is_refused_unread(client):
    with socket.create_connection(("127.0.0.1", client.base_url.port), 30) as raw:
        raw.sendall(b"POST /decide HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n" % (MAX_BODY_BYTES + 1))
        assert b" 413 " in raw.recv(1000)


def test_json_is_taken_as_curl_and_windows_send_it_but_not_from_a_web_page(client):
    body, form = b'\xef\xbb\xbf{"observation": [1, 0, 0, 0]}\r\n', {"Content-Type": "application/x-www-form-urlencoded"}
    assert client.post("/decide", content=body, headers=form).json()["action"] == 1
    assert client.post("/decide", content=body, headers={"Origin": "http://localhost"}).status_code == 403


def test_the_openapi_document_is_valid_and_has_the_loops_spaces(client):
    validate(document := client.get("/openapi.json").json())
    schemas = document["components"]["schemas"]
    assert (schemas["Observation"]["maxItems"], schemas["Action"]["maximum"]) == (4, 2)
    assert schemas["Decide"]["properties"]["observation"]["$ref"].endswith("/Observation")
    assert len(document["paths"]) == 8


def test_a_token_guards_all_but_the_probes_and_is_needed_off_loopback(stand_in, tmp_path, loop):
    loop.configure(rewards={"window_seconds": 60})
    assert "needs a token" in loop.refusal("serve", "--host", "0.0.0.0")
    stand_in.publish()
    with serving(stand_in, tmp_path / "guarded", f"HEADRACE_SERVE_TOKEN={TOKEN}") as client:
        until_ready(client)
        given = [TOKEN, f"Bearer {TOKEN}x", "Bearer", "Bearer é".encode(), f"Bearer {TOKEN}"]
        answers = [client.post("/decide", json={"observation": A}, headers={"Authorization": value}) for value in given]
        assert [answer.status_code for answer in answers] == [401, 401, 401, 401, 200]
        assert client.get("/openapi.json").status_code == 401
        assert TOKEN not in client.child.log.read_text()


def in_process(agent, max_waiting):
    app = App("loop", None)
    app.replica = Replica(agent, max_waiting)
    return httpx.AsyncClient(transport=httpx.ASGITransport(app.asgi), base_url="http://localhost")


def test_requests_that_come_during_an_inference_share_the_next_and_overload_is_refused_at_once(stand_in, monkeypatch):
    stand_in.publish()
    agent, sizes, go = stand_in.agent(), [], threading.Event()
    answer = agent.answer
    monkeypatch.setattr(
        agent, "answer", lambda questions: sizes.append(len(questions)) or (go.wait(30) and answer(questions))
    )

    async def load(client):
        def ask(number):
            return asyncio.create_task(client.post("/decide", json={"observation": A, "id": number}))

        tasks = [ask(0)]
        await asyncio.to_thread(wait_until, lambda: sizes, "the first inference")
        tasks += map(ask, range(1, 11))
        refused = await tasks.pop()
        assert (refused.status_code, (await client.get("/health")).status_code) == (429, 200)
        go.set()
        return [answered.json()["id"] for answered in await asyncio.gather(*tasks)]

    assert asyncio.run(load(in_process(agent, 10))) == list(map(str, range(10)))
    assert sizes == [1, 9]


def test_the_requests_trace_leads_to_the_message(stand_in, monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(telemetry, "_tracer", lambda: provider.get_tracer("test"))
    stand_in.publish()
    headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-01"}
    asyncio.run(in_process(agent := stand_in.agent(), 10).post("/decide", json={"observation": A}, headers=headers))
    agent.close()

    spans = {span.name: span for span in exporter.get_finished_spans()}
    request, send = spans["POST /decide"], spans[f"send {stand_in.topics.decisions}"]
    assert (request.context.trace_id, request.parent.span_id) == (int("ab" * 16, 16), int("cd" * 8, 16))
    assert [link.context.span_id for link in send.links][1:] == [request.context.span_id]
    [message] = read_topic(stand_in.cluster, stand_in.topics.decisions)
    assert telemetry.context_of(message).span_id == send.context.span_id
