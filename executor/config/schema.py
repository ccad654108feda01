"""JSON Schemas of the config and of a job, for editors."""

import typing
from typing import Any

import msgspec

from executor import documents
from executor.config import Config
from executor.config.layers import NOT_BY_ROLE
from executor.job.model import Job

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def _schema_of(kind: Any) -> dict[str, Any]:
    """Describes a type. msgspec's own schemas cannot describe a default such as a Size."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if len(options := documents.options_of(kind)) > 1:
        return {"anyOf": list(map(_schema_of, options))}
    if documents.is_table(kind):
        fields = msgspec.structs.fields(kind)
        properties = {field.encode_name: _schema_of(field.type) for field in fields}
        required = [field.encode_name for field in fields if field.required]
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }
    if origin is tuple:
        return {"type": "array", "items": _schema_of(arguments[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": _schema_of(arguments[1])}
    if hasattr(kind, "parse"):
        return {"title": kind.__name__, "type": ["string", "number"]}
    return msgspec.json.schema(kind)


def job_schema() -> dict[str, Any]:
    return _DIALECT | _schema_of(Job)


def config_schema() -> dict[str, Any]:
    schema = _schema_of(Config)
    by_role = {key: value for key, value in schema["properties"].items() if key not in NOT_BY_ROLE}
    schema["properties"]["roles"]["additionalProperties"] = schema | {"properties": by_role}
    return _DIALECT | schema
