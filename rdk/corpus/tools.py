"""The tools that a request offers, as chat templates take them."""

from collections.abc import Mapping
from typing import Any

from rdk.corpus.fields import Fields, field_name, json_or_text


def read_tools(request: Fields) -> list[dict[str, Any]]:
    """In the form of OpenAI's chat API. Those that a provider runs itself have no name."""
    listed = json_or_text(request.take("tools", "functions", kind=str | list)[0])
    functions = [f for tool in listed for f in _functions(tool)] if isinstance(listed, list) else []
    return [{"type": "function", "function": f} for f in functions if "name" in f]


def _functions(tool: object) -> list[dict[str, Any]]:
    if not isinstance(tool, Mapping):
        return []
    fields = {field_name(key): value for key, value in tool.items() if value is not None}
    if isinstance(inner := fields.get("function"), Mapping):
        return [dict(inner)]
    if isinstance(declared := fields.get("function_declarations"), list):  # Gemini's
        return [function for one in declared for function in _functions(one)]
    if "input_schema" in fields:  # Anthropic's
        fields["parameters"] = fields["input_schema"]
    return [{key: fields[key] for key in ("name", "description", "parameters") if key in fields}]
