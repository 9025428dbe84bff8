"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Model = Annotated[str, Argument(metavar="MODEL", help="The target: a hub name or a folder.")]
BundleIn = Annotated[Path, Argument(metavar="DIR", help="A bundle.")]
BundleOut = Annotated[Path, Option(metavar="DIR", help="The bundle to write.")]
FileOut = Annotated[Path, Option(metavar="FILE", help="The file to write.")]
MapSize = Annotated[
    str | None,
    Option(metavar="K|P%", help="Ids in each map.", show_default="a quarter, at most 32,768"),
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1, ...", show_default="the GPU, if any")]
Dtype = Annotated[
    str | None,
    Option(help="float32, bfloat16 or float16.", show_default="float32 on the CPU, else bfloat16"),
]

SOURCE_HELP = (
    "A text or JSONL file, or a dataset as NAME:CONFIG:SPLIT, such as "
    "Salesforce/wikitext:wikitext-103-raw-v1:train. Repeat for several."
)
