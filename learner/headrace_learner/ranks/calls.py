"""Rank 0 decides everything, and has every rank's `Share` do it. So no skew can put them out of step."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, Concatenate, ParamSpec, TypeVar, get_type_hints

import msgspec
from confluent_kafka import KafkaException

from headrace_infra import probes
from headrace_infra.kafka import UnavailableError
from headrace_infra.refusals import worded
from headrace_learner.ranks.group import Group, OtherRankError, RankLostError
from headrace_learner.ranks.share import Share
from headrace_learner.replay.ingest import TopicReplacedError
from headrace_learner.replay.store import DamagedStoreError, StoreError
from headrace_learner.training.trainer import DivergedError
from headrace_schemas.errors import HeadraceError

logger = logging.getLogger(__name__)

Arguments = ParamSpec("Arguments")
ResultT = TypeVar("ResultT")

# What the service tells apart, narrowest first. Another rank's error is raised in rank 0 as one of these.
_KINDS = DivergedError, DamagedStoreError, StoreError, TopicReplacedError, UnavailableError, HeadraceError
_METHODS: dict[str, Callable[..., Any]] = {name: value for name, value in vars(Share).items() if name[0] != "_"}
# Filling a store and reading it back can take one rank minutes longer than another.
_SLOW = Share.open.__name__, Share.prepare.__name__


class _Answer(msgspec.Struct, array_like=True):
    result: msgspec.Raw = msgspec.Raw(msgspec.msgpack.encode(None))
    kind: int | None = None
    message: str = ""


@cache
def _types(name: str) -> tuple[Any, Any]:
    *arguments, result = get_type_hints(_METHODS[name]).values()
    return tuple.__class_getitem__(tuple(arguments)), result


class Calls:
    def __init__(self, group: Group, share: Share) -> None:
        self.group, self.share = group, share
        self._lost = False

    def each(
        self, method: Callable[Concatenate[Share, Arguments], ResultT], *given: Arguments.args, **_: Arguments.kwargs
    ) -> list[ResultT]:
        """For rank 0. Gives the results in rank order, or raises the first rank's error that has one."""
        if self.group.seat.ranks == 1:
            return [self._call(method.__name__, given)]
        if self._lost:
            raise RankLostError("the ranks are out of step")
        self._exchange(msgspec.msgpack.encode((method.__name__, given)))
        own, answers = self._answer(method.__name__, given)
        for rank, answer in enumerate(answers):
            if answer.kind is not None:
                raise own or _KINDS[answer.kind](f"rank {rank}: {answer.message}")
        return [msgspec.msgpack.decode(answer.result, type=_types(method.__name__)[1]) for answer in answers]

    def follow(self) -> None:
        """For the other ranks, until they are dismissed."""
        try:
            while call := self._exchange(b"")[0]:
                name, given = msgspec.msgpack.decode(call, type=tuple[str, msgspec.Raw])
                self._answer(name, msgspec.msgpack.decode(given, type=_types(name)[0]))
        finally:
            self.share.close()

    def close_shares(self) -> None:
        if self._lost:
            self.share.close()
        else:
            self.each(Share.close)

    def dismiss(self) -> None:
        if not self._lost:
            self._exchange(b"")

    def _call(self, name: str, given: tuple[Any, ...]) -> Any:
        try:
            return _METHODS[name](self.share, *given)
        except DamagedStoreError:
            self.share.damaged = True
            raise

    def _answer(self, name: str, given: tuple[Any, ...]) -> tuple[Exception | None, list[_Answer]]:
        own = None
        try:
            answer = _Answer(msgspec.Raw(msgspec.msgpack.encode(self._call(name, given))))
        except OtherRankError:
            answer = _Answer()
        except RankLostError:
            self._lost = True
            raise
        except Exception as error:
            own, answer = error, _failure(error)
        with probes.excused() if name in _SLOW else nullcontext():
            answers = self._exchange(msgspec.msgpack.encode(answer))
        return own, [msgspec.msgpack.decode(answer, type=_Answer) for answer in answers]

    def _exchange(self, data: bytes) -> list[bytes]:
        try:
            return self.group.exchange(data)
        except BaseException:
            self._lost = True
            raise


def _failure(error: Exception) -> _Answer:
    if isinstance(error, KafkaException):
        error = UnavailableError(worded(error))
    if not isinstance(error, HeadraceError):
        logger.error("this rank failed", exc_info=error)
        error = HeadraceError(f"{type(error).__name__}: {error}")
    return _Answer(kind=next(place for place, kind in enumerate(_KINDS) if isinstance(error, kind)), message=str(error))
