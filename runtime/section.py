"""The base of every group of settings."""

import difflib
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

Reference = Annotated[str, Field(pattern=r"^.+:\w+$")]
"""Names a user's code: `package.module:name` or `path/to/file.py:name`."""


class Section(BaseModel):
    """Frozen settings in which an unknown key is an error that suggests the nearest."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(str(key), cls.model_fields, n=1, cutoff=0)
                raise ValueError(f"unknown setting '{key}'; did you mean '{nearest[0]}'?")
        return given
