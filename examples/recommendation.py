"""Choosing the product to show at a checkout: `python examples/recommendation.py`.

Shows the bandit, one-step episodes, rare rewards, and a mask for what is out of stock.
"""

import numpy as np

PRODUCTS, COUNTRIES, SHELVES = 8, 5, 4
_tastes = np.random.default_rng(0)
BY_COUNTRY, BY_HISTORY = _tastes.normal(0, 0.6, (COUNTRIES, PRODUCTS)), _tastes.normal(0, 0.7, (SHELVES, PRODUCTS))
BY_BASKET = np.linspace(-0.7, 0.7, PRODUCTS)


def shopper(random):
    """What the shop knows of a shopper, and the chance of a click on each product, which it does not know."""
    country, spend, history = random.integers(COUNTRIES), random.normal(), random.random(SHELVES) < 0.3
    liking = BY_COUNTRY[country] + history @ BY_HISTORY + spend * BY_BASKET - 2.5
    seen = {"country": country, "basket_cents": 4000 * np.exp(spend / 2), "bought_before": history}
    return seen, 1 / (1 + np.exp(-liking))


def best_sellers(random):
    """The rule: the product in stock with the highest click rate in the shopper's country, known all but exactly."""
    clicks = np.zeros((COUNTRIES, PRODUCTS))
    for seen, chances in (shopper(random) for _ in range(20_000)):
        clicks[seen["country"]] += chances
    return lambda seen, in_stock: np.argmax(clicks[seen["country"]] * in_stock)


def main():
    from local_loop import local_loop

    random = np.random.default_rng(1)
    rule = best_sellers(random)
    with local_loop(__file__) as (agent, pacer):
        for block in range(5):
            learned = ruled = 0.0
            for _ in range(5000):
                seen, chances = shopper(random)
                in_stock = random.permutation(PRODUCTS) > 0
                pacer.wait()
                episode = agent.episode(seen)
                product = episode.act(mask=in_stock)
                episode.observe(seen, random.random() < chances[product], terminated=True)
                learned, ruled = learned + chances[product] / 50, ruled + chances[rule(seen, in_stock)] / 50
            print(f"{5000 * (block + 1):,} shoppers: {learned:.1f}% click", flush=True)
    print(f"Expected clicks in 100, over the same last 5,000 shoppers: rule {ruled:.1f}, learned {learned:.1f}")


if __name__ == "__main__":
    main()
