"""Users' own code, named as `module:object` in the settings."""

import hashlib
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from headrace_schemas.errors import HeadraceError

NAME_PATTERN = r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*(\.[^\W\d]\w*)*"


class PluginError(HeadraceError):
    """Names the setting, and the line of the user's code that failed."""


class Plugin(NamedTuple):
    target: Any
    digest: str
    """Of the module's file."""


def checked_name(name: str | None, *built_in: str) -> str | None:
    if not (name is None or name in built_in or re.fullmatch(NAME_PATTERN, name)):
        raise ValueError(f"expected {''.join(f'{known}, ' for known in built_in)}module:object, got {name!r}")
    return name


def look_in(folder: Path) -> None:
    """Modules beside the settings file can be named. They come last, so that none shadows a library."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def load(key: str, name: str) -> Plugin:
    with blamed(key, name):
        invalidate_caches()
        digest = _digest(module := name.partition(":")[0])
        try:
            target = pkgutil.resolve_name(name)
        except AttributeError as error:
            edited = digest != _digest.__wrapped__(module)
            raise AttributeError(f"{error}{'; its file has changed, so restart the learner' * edited}") from None
        if not callable(target):
            raise TypeError(f"expected a class or a function, got {type(target).__name__}")
        return Plugin(target, digest)


@cache
def _digest(module: str) -> str:
    """Cached, since the code that runs stays what was imported, whatever becomes of the file."""
    source = Path(str(import_module(module).__file__)).read_bytes()
    return hashlib.sha256(source.replace(b"\r\n", b"\n")).hexdigest()


def describe(error: BaseException, name: str) -> str:
    """The error, with its last place in the plug-in's module."""
    file = getattr(sys.modules.get(module := name.partition(":")[0]), "__file__", module.replace(".", "/") + ".py")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(str(file))]
    place = f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {error}"


@contextmanager
def blamed(key: str, name: str) -> Iterator[None]:
    try:
        yield
    except PluginError:
        raise
    except (Exception, SystemExit) as error:
        raise PluginError(f"{key}: {name}: {describe(error, name)}") from error


def require_trusted(names: set[str], named_here: set[str], folder: Path) -> None:
    """A name read from Kafka or a mirror must not be able to run just any installed code."""
    for name in sorted(names - named_here):
        package = name.partition(":")[0].partition(".")[0]
        if getattr(find_spec(package), "origin", None) not in _files(folder.absolute(), package):
            raise PluginError(f"{name} was used then, and is neither named in the settings nor in a module beside them")


def _files(folder: Path, package: str) -> list[str]:
    return [str(folder / f"{package}.py"), str(folder / package / "__init__.py")]
