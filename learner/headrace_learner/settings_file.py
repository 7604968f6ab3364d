"""Reads `headrace.toml` and the environment's overrides, and writes a commented file to start from."""

import difflib
import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from pydantic_settings import BaseSettings, SettingsConfigDict
from pydantic_settings import SettingsError as SourceError

from headrace_learner import plugins
from headrace_learner.section import BACKSLASH_HINT, Section
from headrace_learner.settings import Settings, redacted
from headrace_learner.space_settings import SpacesSettings
from headrace_schemas.errors import HeadraceError


class SettingsError(HeadraceError):
    """Names each key that is wrong."""


class _Sources(Settings, BaseSettings):
    """The environment wins over the file, whose values are passed as arguments."""

    model_config = SettingsConfigDict(env_prefix="HEADRACE_", env_nested_delimiter="__", env_ignore_empty=True)

    @classmethod
    def settings_customise_sources(cls, *_: Any, **sources: Any) -> Any:
        return sources["env_settings"], sources["init_settings"]


def load_settings(path: Path) -> Settings:
    try:
        values = _parse(path)
        if private := [key for key in values if key.startswith("_")]:
            raise SettingsError(f"{path}: {private[0]}: unknown key")
        if "env" in values and "spaces" not in values:
            values["spaces"] = {"env": values.pop("env")}
        settings = _Sources(**values)
    except FileNotFoundError:
        raise SettingsError(f"there is no settings file {path}; `headrace init` writes one") from None
    except UnicodeDecodeError as error:
        raise SettingsError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None
    except OSError as error:
        raise SettingsError(f"{path}: {error}") from error
    except SourceError as error:
        given = getattr(error.__cause__, "doc", None)
        names = [name for name, value in os.environ.items() if name.startswith("HEADRACE_") and value == given]
        raise SettingsError(f'{", ".join(names) or error}: expected JSON, as in [64, 64] or ["path"]') from None
    except ValidationError as error:
        raise SettingsError(
            "\n".join(f"{_origin(fault, path)}: {_explain(fault)}" for fault in error.errors())
        ) from None
    plugins.look_in(path.absolute().parent)
    return _anchored(settings, path.absolute().parent)


def _parse(path: Path) -> dict[str, Any]:
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise SettingsError(f"{path} is not UTF-8 text (it may be UTF-16); save it as UTF-8")
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        *before, line = (part.strip() for part in text.split("\n")[: int(place[1]) if place else None])
        line, hint = re.sub(r"(?<=://).*@", "", line), ""  # A URL may hold a password.
        if re.search("[\u2018\u2019\u201c-\u201e]", line):
            hint = '; use straight quotes (") instead of curly ones'
        elif "\\" in line:
            hint = f"; {BACKSLASH_HINT}"
        quote = f": {line[:200]!r}" if _quotable(line, before) else ""
        raise SettingsError(f"{path}: {error}{quote}{hint}") from None


def _quotable(line: str, before: list[str]) -> bool:
    """Only the line of a known key outside [kafka]: any other may be a password under a misspelt name."""
    table = next((earlier.strip("[").partition("]")[0] for earlier in before[::-1] if earlier.startswith("[")), "")
    key = f"{table}.{line.partition('=')[0].strip()}".lstrip(".")
    return key in _keys(Settings) and not key.startswith("kafka")


def _origin(fault: ErrorDetails, path: Path) -> str:
    """The variable that gave the wrong value, or else the file."""
    parts = [str(part).upper() for part in fault["loc"]]
    names = ("HEADRACE_" + "__".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((name for name in names if os.environ.get(name)), str(path))


def _anchored(settings: Settings, folder: Path) -> Settings:
    mirrors = tuple(
        mirror if "://" in mirror else str(folder / Path(mirror).expanduser())
        for mirror in settings.checkpoints.mirrors
    )
    checkpoints = settings.checkpoints.model_copy(update={"mirrors": mirrors})
    data_dir, kafka = folder / settings.data_dir.expanduser(), settings.kafka.anchored(folder)
    return settings.model_copy(update={"data_dir": data_dir, "checkpoints": checkpoints, "kafka": kafka})


def _explain(fault: ErrorDetails) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        # A key in the wrong section is as common as a misspelt one.
        known = _keys(Settings)
        close = [name for name in known if name.rpartition(".")[2] == fault["loc"][-1]]
        close = close or difflib.get_close_matches(key.lower(), known, 1)
        return f"{key}: unknown key" + (f"; did you mean {' or '.join(close)}?" if close else "")
    if fault["type"] == "missing":
        return f"{key}: required"
    if fault["type"] == "value_error":
        return f"{key}: {fault['ctx']['error']}".replace(f"{key}: {key}: ", f"{key}: ").removeprefix(": ")
    expected = {"tuple_type": "expected a list in [brackets]", "model_type": "expected a table"}.get(fault["type"])
    got = "" if key.startswith("kafka") else redacted(f", got {fault['input']!r}")
    return f"{key}: {expected or fault['msg'].replace('Input should be', 'expected')}{got}"


def _keys(model: type[BaseModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(prefix + name)
        for kind in get_args(field.annotation) or [field.annotation]:
            if isinstance(kind, type) and issubclass(kind, Section):
                keys += _keys(kind, f"{prefix}{name}.")
    return keys


def differences(old: BaseModel, new: BaseModel) -> dict[str, str]:
    """For each dotted key that changed, its old and new value. A secret's are stars."""
    before, after = _flatten(old.model_dump(mode="json")), _flatten(new.model_dump(mode="json"))
    # Stars all look alike, so it is the values themselves that are compared.
    was, now = _flatten(old.model_dump()), _flatten(new.model_dump())
    keys = sorted(key for key in before | after if was.get(key) != now.get(key))
    return {key: redacted(f"{key}: {json.dumps(before.get(key))} -> {json.dumps(after.get(key))}") for key in keys}


def _flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def template(name: str, env: str | None, values: dict[str, Any] | None = None) -> str:
    """Every key with its meaning. All but the name, the spaces, a simulator's strategy and `values` are comments."""
    fields = SpacesSettings.model_fields
    spaces = {"env": env} if env else {key: _example(fields[key]) for key in ("observation", "action")}
    values = ({"rollout.strategy": "immediate"} if env else {}) | (values or {})
    rollout = {"strategy": values.get("rollout.strategy", "guarded")}
    try:
        settings = Settings.model_validate({"name": name, "spaces": spaces, "rollout": rollout}).resolved()
    except ValidationError as error:
        raise SettingsError(_explain(error.errors()[0])) from None
    active = {"name": name, **{f"spaces.{key}": value for key, value in spaces.items()}, **values}
    top = ["name", "data_dir", "seed"]
    lines = ["## The environment overrides any key, as in HEADRACE_ALGORITHM__LEARNING_RATE=3e-4.", ""]
    lines += _entries(settings, top, "", active)
    for key in ["spaces", *(key for key in Settings.model_fields if key not in [*top, "spaces"])]:
        section = getattr(settings, key)
        lines += ["", f"[{key}]", *_entries(section, list(type(section).model_fields), f"{key}.", active)]
    return "\n".join(lines) + "\n"


def _entries(section: BaseModel, keys: list[str], prefix: str, active: dict[str, Any]) -> list[str]:
    defaults = section.model_dump(mode="json")
    lines = []
    for key in keys:
        field = type(section).model_fields[key]
        value = active.get(prefix + key, _example(field) if defaults[key] is None else defaults[key])
        lines += [
            f"## {field.description}",
            f"{'' if prefix + key in active else '# '}{key} = {_toml(value)}",
        ]
    return lines


def _example(field: FieldInfo) -> Any:
    assert field.examples
    return field.examples[0]


def _toml(value: Any) -> str:
    if isinstance(value, dict) and value:
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    return json.dumps(value, ensure_ascii=False)
