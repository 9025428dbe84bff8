"""RDK's public surface, as a set of plain facts. A later release may add facts, and lose none."""

import inspect
import json
from importlib.metadata import distribution

import typer

import rdk


def python_facts():
    for name in rdk.__all__:
        yield name
        value = getattr(rdk, name)
        if not inspect.isclass(value) or not issubclass(value, BaseException):
            yield from _parameters(name, value)
        for member in dir(value) if inspect.isclass(value) else ():
            if not member.startswith("_"):
                yield f"{name}.{member}"
                if inspect.isfunction(method := getattr(value, member)) or inspect.ismethod(method):
                    yield from _parameters(f"{name}.{member}", method)


def _parameters(name, function):
    parameters = inspect.signature(function).parameters.values()
    # One fact for all that are required, so that none can be added.
    yield f"{name} requires {[p.name for p in parameters if p.default is p.empty]}"
    for place, parameter in enumerate(parameters):
        if parameter.kind is not parameter.KEYWORD_ONLY:
            yield f"{name} takes {parameter.name} at {place}"
        if parameter.default is not parameter.empty:
            default = (
                "a function" if inspect.isfunction(parameter.default) else repr(parameter.default)
            )
            yield f"{name} takes {parameter.name} = {default}"


def command_facts(app):
    for name, command in typer.main.get_command(app).commands.items():
        yield f"rdk {name} requires {[p.opts[0] for p in command.params if p.required]}"
        for option in command.params:
            for spelling in option.opts + option.secondary_opts:
                for again in {"", " ..." * option.multiple}:  # what may be repeated need not be
                    yield f"rdk {name} {spelling}{again} = {option.default!r}"
    for entry in distribution("rdk-draft").entry_points:
        yield f"{entry.group}: {entry.name} = {entry.value}"


def json_facts(name, content):
    """The path of each key. Under some, the keys are data."""
    if isinstance(content, list):
        for item in content:
            yield from json_facts(f"{name}[]", item)
    for key, value in content.items() if isinstance(content, dict) else ():
        key = (
            "*"
            if name.endswith(("categories", "histogram", "blend", "freq", "var"))
            and not name.startswith("show")
            else key
        )
        yield f"{name}.{key}"
        yield from json_facts(f"{name}.{key}", value)


def output_facts(run, bundle, model, data):
    """`run` takes a command's words, and gives its result."""
    quick = ["--max-new-tokens", 12, "--device", "cpu"]
    for name, words in {
        "show": [bundle],
        "check": [bundle, "--model", model, "--data", data],
        "generate": [bundle, "Hi", *quick],
        "compare": [bundle, "--limit", 2, "--decode", *quick],
    }.items():
        yield from json_facts(name, json.loads(run(name, *words, "--json").stdout))
    fields = dict.fromkeys(rdk.Benchmark.__dataclass_fields__, 0)
    yield from json_facts("bench", rdk.Benchmark(**fields).to_json())
