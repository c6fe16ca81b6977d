import jsonschema_rs
import pytest

from devengine.core.errors import Refused
from devengine.turns.values import value_for

NODE = {"$ref": "#/$defs/node"}
LINKS = {"next": {"anyOf": [NODE, {"type": "null"}]}, "children": {"type": "array", "items": NODE}}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object", "properties": {"a": {"enum": [7, 8]}, "b": {}}, "required": ["a", "c"]},
        {"$defs": {"node": {"type": "object", "properties": LINKS, "required": [*LINKS]}}} | NODE,
        {"type": "array", "items": {"type": ["boolean", "null"]}, "minItems": 3},
        {"type": "array", "prefixItems": [{"const": "x"}, {"type": "null"}]},
        {"type": "array", "maxItems": 0},
        {"oneOf": [{"type": "string", "minLength": 20}, {"type": "integer"}]},
        {"allOf": [{"type": "string", "maxLength": 1}]},
        {"type": "integer", "minimum": 5, "maximum": 5},
        {"type": "integer", "exclusiveMinimum": 5},
        {"type": "integer", "exclusiveMaximum": -5},
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
    ],
    ids=lambda schema: str(schema)[:50],
)
def test_a_value_fits_its_schema(schema):
    jsonschema_rs.validate(schema, value_for(schema))


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#"},
        {"$ref": "#/nowhere"},
        {"type": "array", "minItems": 10**9},
        {"type": "string", "minLength": 10**9},
        {"properties": 5},
    ],
    ids=str,
)
def test_a_schema_that_is_broken_or_asks_too_much_is_refused(schema):
    with pytest.raises(Refused, match="schema"):
        value_for(schema)
