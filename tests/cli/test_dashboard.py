"""The page, in headless Chromium."""

import re

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.doors import Doors
from tests.support.loop import HEADRACE
from tests.support.programs import program
from tests.support.waiting import wait_until

HOSTILE = ['<img src=x onerror="window.hacked=1">', "</td></table><script>window.hacked=1</script>", "w" * 200]


@pytest.fixture
def address(loop):
    child = loop.spawn("dashboard", [*HEADRACE, "dashboard", loop.config, "--port", 0])
    return wait_until(lambda: re.search(r"Dashboard: (\S+)\n", child.log.read_text()), child.last_lines)[1]


@pytest.fixture
def page():
    chromium = program("chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(viewport={"width": 1320, "height": 1000})
        page.problems, page.asked = [], []
        page.on("pageerror", lambda error: page.problems.append(error))
        page.on("dialog", lambda dialog: page.problems.append(dialog))
        page.on("request", lambda request: page.asked.append(request.url))
        expect.set_options(timeout=60_000)
        yield page


def test_the_page_shows_a_loop_and_keeps_hostile_names_as_text(loop, address, page):
    page.goto(address)
    expect(page.locator("#error")).to_contain_text("has no topic")
    loop.configure(
        rollout={"strategy": "guarded", "interval_seconds": 0.3},
        algorithm={"gamma": 0.5, "hidden": [16], "batch_size": 32, "learning_rate": 5e-3},
        training={"min_steps": 200},
        exploration={"schedule": "constant", "start": 0.05},
    )
    loop.start()
    fleet = [Doors(loop, agent_id=name) for name in HOSTILE]

    def play():
        return [doors.play(7) for doors in fleet]

    running = fleet[0].until(
        lambda status: status.live_version > 1 and status.canary.get("candidate_return"), "a canary", play
    )
    expect(page.locator("#error")).to_be_hidden()
    expect(page.locator("#name")).to_have_text(loop.topics.name)
    expect(page.locator("#canary")).to_contain_text(re.compile(r"v\d+, at \d+%.*over \d+ episodes"))
    expect(page.locator("#agents td.long")).to_have_text(sorted(HOSTILE))
    expect(page.locator("#versions")).to_contain_text(f"v{running.live_version} × 3")
    expect(page.locator("#health")).to_contain_text("Nothing needs you")
    expect(page.locator("#returns .mark.good title").last).to_contain_text("promoted by guard")

    loop.here("policies rollback", "--version", 1, "--reason", HOSTILE[0])
    loop.produce(loop.topics.transitions, [b"garbage"] * 500)
    expect(page.locator("#returns .mark.bad title").first).to_contain_text(HOSTILE[0])
    expect(page.locator("#changes")).to_contain_text(HOSTILE[0])
    expect(page.locator("#canary")).to_contain_text("promotion is paused")
    expect(page.locator("#health .alert")).to_contain_text("of recent steps are rejected")

    episode = fleet[1].agent.episode([0.25, 0, 0, 0])
    episode.record(0, [0.75, 0, 0, 0], 3)
    episode.record(1, [0, 0, 0, 0], 4, True)
    fleet[1].agent.flush()
    page.fill("#wanted", str(episode.id))
    page.click("#find")
    expect(page.locator("#episode-note")).to_have_text(f"{episode.id}: 2 steps, which earned 7")
    page.locator("#step").press("ArrowRight")
    expect(page.locator("#step-facts")).to_contain_text("1, terminated")
    expect(page.locator("#step-facts")).to_contain_text(HOSTILE[1])
    expect(page.locator("#step-observation")).to_contain_text("[0]0.75")
    page.fill("#wanted", HOSTILE[0])
    page.press("#wanted", "Enter")
    expect(page.locator("#episode-note")).to_have_text(f"The log holds no episode {HOSTILE[0]}.")

    assert (page.evaluate("window.hacked"), page.locator("main img, main script").count(), page.problems) == (
        None,
        0,
        [],
    )
    assert all(url.startswith(address) for url in page.asked)
    for width in (1320, 400):
        page.set_viewport_size({"width": width, "height": 900})
        wait_until(lambda: page.evaluate("document.documentElement.scrollWidth <= innerWidth"), "no sideways scroll")


def test_it_only_reads_and_answers_only_its_own_page(address):
    with httpx.Client(base_url=address, trust_env=False) as client:
        assert "default-src 'self'" in client.get("/").headers["Content-Security-Policy"]
        assert client.post("/api/overview").status_code == 501
        assert client.get("/", headers={"Host": "elsewhere.example"}).status_code == 403
        assert client.get("/api/episode?id=1", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
        assert [client.get(path).status_code for path in ("/views.py", "/api/overview?range=1y")] == [404, 404]
