import json

from headrace_schemas.framing import schema_text


def plain(**changes):
    """A `Transition` as a producer in another language would fill it in."""
    return {
        "producer_id": bytes(range(16)),
        "sequence": 1,
        "agent": "a",
        "episode": "e",
        "index": 2,
        "observation": [1.0, 2.0],
        "action": 1,
        "reward": 0.5,
        "next_observation": [-2.0, 0.0],
        "terminated": True,
        "truncated": False,
        "event_time": 64,
        "probability": 0.25,
        "applied": None,
        "mask": None,
        "next_mask": None,
        "version": 3,
        "rollout": 4,
        "arm": "candidate",
        "exploration": 0.5,
    } | changes


def transition_schema(*new_fields):
    schema = json.loads(schema_text("Transition"))
    return schema | {"fields": [*schema["fields"], *new_fields]}
