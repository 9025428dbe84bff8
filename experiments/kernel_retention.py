"""Do the GPU kernels keep the torch path's retention, on a real head and real hidden states?

`dump` runs the models, anywhere. `measure` and `quantised` need only what it wrote, the bundle and
a GPU.
"""

from dataclasses import replace
from pathlib import Path

import torch
import typer

import rdk
from experiments.common import record
from experiments.formats import FORMATS, packed
from rdk.corpus.sources import Corpus, Reader
from rdk.decode.decoder import Decoder
from rdk.evaluate.prompts import choose_documents, encode_prompts
from rdk.evaluate.trace import Tracer
from rdk.heads.full import FullHead
from rdk.heads.head import top_tokens
from rdk.heads.sketch.fit import SketchFitter
from rdk.heads.sketch.sketch_head import SketchHead
from rdk.models.placement import LoadOptions
from rdk.output_layer import OutputLayer
from rdk.store.materials import Shelf
from rdk.tensor_files import load_tensors, save_tensors

app = typer.Typer()


@app.command()
def dump(bundle: Path, out: Path) -> None:
    decoder = Decoder.load(rdk.open_bundle(bundle), None, None, LoadOptions.choose())
    reader, encoder = Reader(Corpus([])), decoder.target.source.encoder
    prompts = encode_prompts(choose_documents(reader, None), reader, encoder, 1024, torch.empty(0))
    traces = [trace for _, trace in Tracer(decoder, 64, 0).traces(prompts)]
    tensors = {
        "weight": torch.cat([*decoder.drafter.output.chunks()]).bfloat16(),  # as it was published
        "hidden": torch.cat([trace.drafter for trace in traces]).half(),
        "best": torch.cat([trace.answer for trace in traces]),
    }
    save_tensors(tensors, out)


@app.command()
def measure(bundle: Path, states: Path) -> None:
    weight, hidden, best = map(load_tensors(states).get, ("weight", "hidden", "best"))
    assert weight is not None and hidden is not None and best is not None
    full = top_tokens(rdk.load_head(bundle, weight.cuda().float(), "full"), hidden)
    results = []
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        head = rdk.load_head(bundle, weight.to("cuda", dtype))
        tokens = top_tokens(head, hidden)
        results.append(
            {
                "path": type(vars(head)["step"]).__name__,
                "dtype": str(dtype),
                "retention": 100 * int((tokens == best).sum()) / int((full == best).sum()),
                "same_as_full": 100 * float((tokens == full).float().mean()),
            }
        )
        print(results[-1])
    record("kernel_retention", weights="real", positions=len(best), results=results)


@app.command()
def quantised(bundle: Path, states: Path) -> None:
    """Each format's sketch, fitted as the bundle's was, against that format's own top tokens."""
    shelf, tensors, results = Shelf(rdk.open_bundle(bundle)), load_tensors(states), []
    own, hidden = shelf.sketch.fitted, tensors["hidden"].bfloat16()
    for name in (None, *FORMATS):
        plain = tensors["weight"]
        output = OutputLayer.of(packed(plain, name).read(plain.dtype) if name else plain).to("cuda")
        sketch = SketchFitter(output, shelf.statistics.drafter).fit(own.setting.rank)
        found = top_tokens(SketchHead(output, replace(own, sketch=sketch)), hidden)
        wanted = top_tokens(FullHead(OutputLayer.of(torch.cat([*output.chunks()]))), hidden)
        results.append(
            {"format": name, "same_as_full": 100 * float((found == wanted).float().mean())}
        )
        print(results[-1])
    about = {"weights": "real", "positions": len(hidden), "setting": own.setting._asdict()}
    record("quantised_retention", **about, results=results)


if __name__ == "__main__":
    app()
