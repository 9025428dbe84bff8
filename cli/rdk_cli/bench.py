"""`rdk bench`."""

import json
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import IO, Annotated, Any

import typer
from typer import Option

import rdk
from rdk.printing import printable
from rdk.progress import Progress
from rdk.serving.engine import LAUNCHERS, Options, launcher_of
from rdk.serving.flags import naming_target
from rdk.sglang.flags import FLAGS, HEAD_FLAGS, TOKEN_MAP, Flag
from rdk_cli import options as o
from rdk_cli.compare import present
from rdk_cli.console import begin, err, print_json, say, show_facts, warn, width
from rdk_cli.invocation import command_line

CONTEXT_SETTINGS = {"allow_extra_args": True, "ignore_unknown_options": True}
_ROWS = (
    "What to time beside the full head: any head, HEAD:freq|var|blend for one map, auto, or plain "
    "for no speculation. By default: pruned, prior, sketch, boosted and plain; with no bundle, "
    "auto and plain."
)
_STOP = "Stop where the model stops, or run on. By default, only random requests run on."
_CHAT = (
    "Ask every turn as chat, or each first question as bare text. By default chat, but for random "
    "requests."
)


def _ablation(text: str, **more: Any) -> Any:
    return Option(help=text, rich_help_panel="With --ablate", **more)


def _head_flag(flag: Flag) -> Any:
    return Option(metavar=flag.metavar, help=flag.help, rich_help_panel="Draft head")


def _workload(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Workload")


def _longest(what: str, flag: str) -> Any:
    return _workload(f"The longest random {what}.", f"{flag}-len", flag)


@o.each
def _a_bundle_or_auto(name: Path) -> None:
    if not Options(str(name)).is_auto:
        rdk.open_bundle(name)


def command(
    context: typer.Context,
    ablate: Annotated[
        Path | None,
        Option(
            metavar="DIR|auto",
            help="Time this bundle's heads and maps, or the auto head, against the full head and "
            "no speculation.",
            parser=o.path_or_repo,
            callback=_a_bundle_or_auto,
        ),
    ] = None,
    rows: Annotated[list[str] | None, _ablation(_ROWS, metavar="NAME,...")] = None,
    repeats: Annotated[
        int | None, _ablation("Starts of the engine for each row.", show_default="3")
    ] = None,
    batch: Annotated[
        int | None,
        Option(
            help="The most requests at a time.",
            show_default="the engine's own limit",
            callback=o.counting("--batch"),
        ),
    ] = None,
    engine: Annotated[
        str,
        Option(
            metavar="|".join(LAUNCHERS),
            help="What to time.",
            callback=o.among(list(LAUNCHERS), "engine"),
        ),
    ] = "sglang",
    result_filename: Annotated[Path | None, Option(help="Append each result as JSON.")] = None,
    engine_log: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Append the engine's log.",
            show_default="the terminal; with --ablate, a temporary file",
        ),
    ] = None,
    as_json: o.Json = False,
    report: o.Report = None,
    force: o.Force = False,
    speculative_token_map: Annotated[str | None, _head_flag(TOKEN_MAP)] = None,
    speculative_weaker_drafter_probs: Annotated[str | None, _head_flag(FLAGS["probs"])] = None,
    speculative_rdk_head: Annotated[str | None, _head_flag(FLAGS["bundle"])] = None,
    speculative_rdk_method: Annotated[str | None, _head_flag(FLAGS["method"])] = None,
    speculative_rdk_record: Annotated[str | None, _head_flag(FLAGS["record"])] = None,
    dataset_name: Annotated[str, _workload("sharegpt or random. Offline, built in.")] = "sharegpt",
    dataset_path: Annotated[str | None, _workload("Your own prompts, in any form.")] = None,
    num_prompts: Annotated[int, _workload("Requests, all sent at once.")] = 1000,
    sharegpt_output_len: Annotated[int | None, _workload("By default, each answer's own.")] = None,
    sharegpt_context_len: Annotated[int | None, _workload("Leave out longer requests.")] = None,
    random_input_len: Annotated[int, _longest("prompt", "--random-input")] = 1024,
    random_output_len: Annotated[int, _longest("answer", "--random-output")] = 1024,
    random_range_ratio: Annotated[float, _workload("The shortest, over the longest.")] = 0.0,
    seed: Annotated[int, _workload("For choosing requests.")] = 42,
    disable_ignore_eos: Annotated[
        bool | None, _workload(_STOP, "--disable-ignore-eos/--ignore-eos")
    ] = None,
    extra_request_body: Annotated[str, _workload("Sampling parameters, as a JSON object.")] = "{}",
    apply_chat_template: Annotated[
        bool | None, _workload(_CHAT, "--apply-chat-template/--no-apply-chat-template")
    ] = None,
    prompt_suffix: Annotated[str, _workload("Added to every prompt.")] = "",
    skip_warmup: Annotated[bool, _workload("Time the first batch.", "--skip-warmup")] = False,
    column: o.Column = None,
    skip_bad: o.SkipBad = False,
    encoding: o.Encoding = None,
    ignore: o.Ignore = None,
    rename: o.Rename = None,
    chat_template_kwargs: o.TemplateOptions = None,
    backend: Annotated[str, Option(hidden=True)] = "engine",
) -> None:
    """Time an engine offline, with the flags of SGLang's old bench_offline_throughput.

    Every other flag goes to the engine: SGLang's --model-path, vLLM's --model, and so on.
    With none of the draft head's flags, the engine drafts with its own full head. With
    --speculative-token-map and --speculative-weaker-drafter-probs, it is the prior head.
    """
    given, flags, launcher = context.params, list(context.args), launcher_of(engine)
    chosen = {field: flag for field, flag in HEAD_FLAGS.items() if given[flag.keyword] is not None}
    told = launcher.read(flags)
    if backend != "engine":
        raise rdk.RdkError(f"the only --backend is engine, not {backend!r}")
    for name in ("report", "rows", "repeats"):
        if given[name] not in (None, (), []) and not ablate:
            raise rdk.RdkError(f"--{name} compares runs, so it needs --ablate")
    if batch and told.batch:
        raise rdk.RdkError(f"--batch is {launcher.BATCH_FLAG}: give one of them")
    flags += [launcher.BATCH_FLAG, str(batch)] if batch else []
    flags = flags if ablate else naming_target(launcher, flags)
    if ablate and (clash := next((flag.name for flag in chosen.values()), told.head_flag)):
        raise rdk.RdkError(f"--ablate chooses each run's head itself: leave out {clash}")
    if chosen:
        options = Options(**{field: given[flag.keyword] for field, flag in chosen.items()})
        flags += launcher.head_flags(options, flags)
    values: dict[str, Any] = {name: given[name] for name in rdk.Workload.__dataclass_fields__}
    values["extra_request_body"] = _body(extra_request_body)
    values["dataset_path"] = o.corpus([dataset_path] if dataset_path else [], given)
    workload = rdk.Workload(**values)
    for file in filter(None, (result_filename, engine_log)):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.open("a").close()  # fail now, and not after the run

    def keep(result: "rdk.Benchmark") -> None:
        if ablate:
            _dimly(f"  {result.output_throughput:,.1f} tokens/s")
        if result_filename:
            with result_filename.open("a") as file:
                file.write(json.dumps(result.to_json()) + "\n")

    begin(f"Starting {launcher.NAME}")
    if ablate:
        from rdk.commands.bench import without_secrets

        choices: dict[str, Any] = {} if repeats is None else {"repeats": repeats}
        choices["rows"] = [name.strip() for names in rows or () for name in names.split(",")]
        with _logging(engine_log) as log:
            watchers: dict[str, Any] = dict(on_log=log, on_result=keep, progress=_counting())
            watchers["on_failure"] = lambda row: _dimly(f"  {row.error}")
            comparison = rdk.ablate(ablate, flags, workload, engine=engine, **choices, **watchers)
        comparison.command = without_secrets(command_line(context))
        present(comparison, as_json, report, force)
        for warning in comparison.warnings:
            warn(warning)
        raise typer.Exit(any(row.error for row in comparison.results))
    with _logging(engine_log) if engine_log else nullcontext(_dimly) as log:
        keep(result := rdk.bench(flags, workload, engine=engine, on_log=log))
    if as_json:
        print_json(result.to_json())
    else:
        _show(result)


def _dimly(line: str) -> None:
    err.print(printable(line), style="dim")


@contextmanager
def _logging(path: Path | None) -> Iterator[Callable[[str], None]]:
    """With no path, to a new temporary file. Either is made, and named, with its first line."""
    with ExitStack() as stack:

        @cache
        def opened() -> IO[str]:
            name = path or tempfile.mkstemp(".log", "rdk-bench-")[1]
            _dimly(f"The engine's log: {name}")
            return stack.enter_context(open(name, "a", buffering=1, errors="backslashreplace"))

        yield lambda line: print(line, file=opened())


def _counting() -> Progress:
    """A line for each run, with the time left once one has finished."""
    started = cache(time.monotonic)

    def announce(label: str, done: int, total: int | None) -> None:
        seconds = (time.monotonic() - started()) * ((total or 0) - done) / max(done, 1)
        left = f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:,.0f} min"
        err.print(
            printable(f"{done + 1} of {total}: {label}" + f" (about {left} left)" * bool(done))
        )

    return announce


def _body(text: str) -> dict[str, Any]:
    try:
        body = json.loads(text)
    except ValueError as error:
        raise rdk.RdkError(f"--extra-request-body is not valid JSON: {error}") from error
    if not isinstance(body, dict):
        raise rdk.RdkError("--extra-request-body must be a JSON object")
    return body


def _show(result: "rdk.Benchmark") -> None:
    facts = {
        "Requests": f"{result.successful_requests:,} from {result.prompts}",
        "Duration": f"{result.total_latency:.2f} s",
        "Tokens": f"{result.total_input_tokens:,} read, {result.total_output_tokens:,} written",
        "Output throughput": f"{result.output_throughput:,.1f} tokens/s",
        "Total throughput": f"{result.total_throughput:,.1f} tokens/s",
        "Environment": ", ".join(f"{name} {value}" for name, value in result.environment.items()),
    }
    if result.token_ms:
        facts["Time for a token"] = f"{result.token_ms:,.2f} ms, after a request's first"
    if (length := result.accept_length) is not None:
        facts["Accept length"] = f"{length:.2f}: {length - 1:.2f} drafts and the target's own token"
    facts["Loops"] = f"{result.loop_share:.1f}% of the answers' tokens"
    if result.loop_share and (length := result.accept_length_without_loops):
        facts["Loops"] += f". Without those answers, the accept length is {length:.2f}"
    show_facts({f"{name}:": fact for name, fact in facts.items()}, 19)
    most = max(result.accept_histogram.values(), default=0)
    longest = min(40, width() - len(f"{'':19} {most:,}"))
    for tokens, cycles in result.accept_histogram.items():
        say(f"{tokens:>17}  {'█' * round(longest * cycles / most)} {cycles:,}")
