"""Logs for people in a terminal, and as lines of JSON elsewhere."""

import logging
from datetime import UTC, datetime
from typing import Any

import msgspec
from opentelemetry import trace

from headrace_schemas.readable import readable
from headrace_schemas.spaces import Spaces
from headrace_schemas.steps import Steps

_PACKAGES = ("headrace_infra", "headrace_agents", "headrace_learner", "headrace_cli")
_STEPS = logging.getLogger("headrace_agents.steps")
_progress: dict[str, int] = {}


def configure(level: str, text: bool) -> None:
    """For Headrace's own commands. The SDK leaves logging to its host."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Text() if text else _Json())
    logging.basicConfig(handlers=[handler])
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level.upper())


def note_episodes(count: int) -> None:
    """Later lines say how many episodes the learner had stored."""
    _progress["episodes"] = count


def log_steps(steps: Steps, spaces: Spaces, logger: logging.Logger = _STEPS) -> None:
    """Only if a logger of Headrace's own is at debug level, and not because a host's root logger is."""
    owner = logging.getLogger(logger.name.partition(".")[0])
    if logging.DEBUG not in (logger.level, owner.level) or not logger.isEnabledFor(logging.DEBUG):
        return
    for step in readable(steps, spaces):
        facts = [step[key] for key in ("index", "observation", "applied", "reward", "next_observation")]
        logger.debug("step %d: state %s, action %s, reward %s, next state %s", *facts, extra={"step": step})


def _context(record: logging.LogRecord) -> dict[str, Any]:
    span, step = trace.get_current_span().get_span_context(), getattr(record, "step", {})
    trace_id = trace.format_trace_id(span.trace_id) if span.is_valid else None
    return {"episode": step.get("episode"), **_progress, "trace_id": trace_id}


class _Text(logging.Formatter):
    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802 (logging's name)
        # Messages quote agents and files, whose control characters must not reach a terminal.
        line = "".join(c if c.isprintable() or c == "\n" else " " for c in super().formatMessage(record))
        known = ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in _context(record).items() if value)
        return f"{line} [{known}]" if known else line


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage().encode(errors="replace").decode(),
            **_context(record),
        }
        entry |= {"step": record.step} if hasattr(record, "step") else {}
        entry |= {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return msgspec.json.encode(entry).decode()
