"""The options for a bundle that was built on another machine."""

from functools import partial
from typing import Annotated

from typer import Option

from rdk.arguments import check_model
from rdk_cli.options import each

_where = partial(Option, show_default="the bundle's", callback=each(check_model))
Model = Annotated[str | None, _where(help="The target: a hub name or a folder.")]
Draft = Annotated[str | None, _where(help="The drafter: a hub name or a folder.")]
