"""The base of every record."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """A value that cannot be changed, and that can be stored as JSON."""

    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")
