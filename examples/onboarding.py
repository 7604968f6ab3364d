"""A service that shows new users tips and then makes one offer: `python examples/onboarding.py`.

Shows three `headrace serve` replicas that share each user's steps, and rewards that come later from another process.
Tips earn nothing themselves, so only learning over several steps finds how many to show.
"""

import http.client
import itertools
import json
import multiprocessing
import random
import time

from headrace_agents import Agent
from headrace_infra.broker.server import free_port

TIP, OFFER = range(2)
TIPS_NEEDED, MOST_TIPS, PRICE = [0, 2, 4], 6, 20


def chance_of_sale(team, tips_seen):
    return max(0.05, 0.8 - 0.3 * abs(tips_seen - TIPS_NEEDED[team]))


def billing(servers, folder, sales):
    """Knows nothing but order numbers, and hears of each sale a while after it."""
    with Agent("onboarding", servers, agent_id="billing", state_dir=folder, policy=False) as agent:
        for paid_at, order in iter(sales.get, None):
            time.sleep(max(0, paid_at - time.time()))
            agent.reward(order, PRICE, reward_id="payment")


def call(replica, path, body=None):
    replica.request("POST" if body else "GET", path, body and json.dumps(body))
    answer = replica.getresponse()
    document = json.load(answer)
    if answer.status >= 400:
        raise ConnectionError(document["error"])
    return document


def connect(port):
    deadline = time.monotonic() + 120
    while True:
        try:
            call(replica := http.client.HTTPConnection("127.0.0.1", port), "/ready")
            return replica
        except ConnectionError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def onboard(user, replicas, sales):
    """Gives the dollars to be expected."""
    team = random.randrange(len(TIPS_NEEDED))
    for tips_seen in range(MOST_TIPS + 1):
        seen, order = {"team": team, "tips_seen": tips_seen}, f"{user}-{tips_seen}"
        request = {"observation": seen, "id": order, "episode_id": user, "mask": [tips_seen < MOST_TIPS, True]}
        if call(random.choice(replicas), "/decide", request)["action"] == OFFER:
            break
    call(random.choice(replicas), "/end", {"episode_id": user})
    if random.random() < chance_of_sale(team, tips_seen):
        sales.put((time.time() + 0.2, order))
    return PRICE * chance_of_sale(team, tips_seen)


def main():
    from local_loop import local_machine

    # The best that one number of tips for everybody can do.
    rule = max(sum(PRICE * chance_of_sale(team, tips) for team in range(3)) / 3 for tips in range(MOST_TIPS + 1))
    processes, users = multiprocessing.get_context("spawn"), itertools.count()
    with local_machine(__file__) as machine:
        ports, sales = [free_port() for _ in range(3)], processes.Queue()
        for port in ports:
            machine.start("serve", "--port", str(port))
        replicas = list(map(connect, ports))
        biller = processes.Process(target=billing, args=[machine.servers, machine.folder, sales], daemon=True)
        biller.start()
        for block in range(1, 9):
            learned = sum(onboard(next(users), replicas, sales) for _ in range(1500)) / 1500
            print(
                f"{1500 * block:,} users: ${learned:.2f} each, version {call(replicas[0], '/ready')['version']}",
                flush=True,
            )
        sales.put(None)
        biller.join()
    print(f"Expected dollars a user, over the last 1,500: rule {rule:.2f}, learned {learned:.2f}")


if __name__ == "__main__":
    main()
