"""What every section of the settings has in common."""

from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

BACKSLASH_HINT = "write a path with backslashes in 'single quotes', or with forward slashes"


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
        hide_input_in_errors=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _no_silent_misreads(cls, given: Any, info: ValidationInfo) -> Any:
        """Strict mode would refuse the environment's strings too, so what lax mode gets wrong is refused here."""
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
                raise ValueError(f"is not a switch, but got {str(value).lower()}")
            if isinstance(value, str) and any(character < " " for character in value):
                raise ValueError(f"got a control character, such as a line break; {BACKSLASH_HINT}")
        return given
