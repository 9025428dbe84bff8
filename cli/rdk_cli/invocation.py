"""The command that gave a result, so that it can be run again."""

import shlex

from typer import Context


def command_line(context: Context) -> str:
    """With the options that differ from their defaults, and any that go on to an engine.

    --force is left out: it was meant for the files that were there at the time.
    """
    words = ["rdk", str(context.command.name)]
    for parameter in context.command.params:
        given = context.params.get(str(parameter.name))
        if given is None or given == parameter.default or parameter.name == "force":
            continue
        flag = parameter.opts[:1] if parameter.param_type_name == "option" else []
        for value in given if isinstance(given, list | tuple) else [given]:
            if value is False:  # such as --ignore-eos
                flag, value = parameter.secondary_opts[:1], True
            words += flag if value is True else [*flag, str(value)]
    return shlex.join(words + context.args)
