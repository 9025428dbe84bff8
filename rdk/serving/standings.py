"""An ablation's runs as a comparison: each row's figures, and what follows from them."""

from collections.abc import Mapping, Sequence
from itertools import chain
from statistics import fmean

from rdk.evaluate.intervals import FEWEST, Estimate
from rdk.evaluate.loops import Loops
from rdk.evaluate.results import Row, fill_figures
from rdk.serving.ablation import FULL, PLAIN
from rdk.serving.benchmark import Benchmark
from rdk.serving.race import Race, cycle_sums
from rdk.serving.workload import Request

_SIMPLEST = [PLAIN, FULL, "pruned", "prior", "sketch"]  # and then all others, in their order


class Standings:
    def __init__(
        self,
        rows: Sequence[Row],
        runs: Mapping[str, Sequence[Benchmark]],
        requests: Sequence[Request],
    ) -> None:
        """`runs` has those of each row that did not fail, by its label."""
        self._rows, self._runs = rows, runs
        self._categories = [request.category for request in requests]
        self._conversations = [request.conversation for request in requests]
        self._race = Race(runs, self._conversations)
        # Of all runs, so that every row leaves out the same requests.
        self.loops = Loops.of(*([a.tokens for a in run.answers] for run in chain(*runs.values())))
        self.reference = PLAIN if PLAIN in runs else next(iter(runs))  # of the outputs
        self.first = runs[self.reference][0]

    def fill(self, is_greedy: bool) -> None:
        sums = [cycle_sums(self._runs.get(row.label, ())) for row in self._rows]
        fill_figures(
            self._rows,
            sums,
            self._categories,
            "accept_length",
            conversations=self._conversations,
            looping=self.loops.prompts,
        )
        for row in filter(lambda row: row.label in self._runs, self._rows):
            runs = self._runs[row.label]
            row.output_throughput = self._race.throughput(row.label)
            row.throughputs = [run.output_throughput for run in runs]
            row.histogram = runs[0].accept_histogram
            row.identical = self._identical(runs) if is_greedy else None
            for name, other in (("speedup", FULL), ("over_plain", PLAIN)):
                if other in self._runs:
                    row.figures[name] = self._race.speedup(row.label, other)
            if times := [run.token_ms for run in runs if run.token_ms]:
                row.figures["token_ms"] = Estimate(fmean(times), min(times), max(times), rough=True)

    def _identical(self, runs: Sequence[Benchmark]) -> int:
        """The requests whose answer is the reference's in every run."""
        answers = zip(self.first.answers, *(run.answers for run in runs), strict=True)
        return sum(all(own.tokens == wanted.tokens for own in ours) for wanted, *ours in answers)

    def winner(self) -> tuple[Row | None, str]:
        """Of the rows that surely beat the full head, the simplest that none surely beats."""
        if obstacle := self._obstacle():
            return None, f"No winner: {obstacle}."
        race, ran = self._race, [row for row in self._rows if row.label in self._runs]
        slower = "; ".join(row.label for row in ran if race.beats(FULL, row.label))
        slower = f" Slower than the full head: {slower}." if slower else ""
        if not (better := [row for row in ran if row.is_eligible and race.beats(row.label, FULL)]):
            nothing = "nothing" + " but a map of filler" * any(
                race.beats(x.label, FULL) for x in ran
            )
            return None, f"No winner: {nothing} beats the full head by more than the noise.{slower}"
        fastest = max(better, key=lambda row: race.throughput(row.label))
        tied = [row for row in better if not race.beats(fastest.label, row.label)]
        best = min(tied, key=lambda row: [*_SIMPLEST, row.head].index(row.head))
        gain, name = race.speedup(best.label, FULL), best.label.replace(PLAIN, "no speculation")
        text = (
            f"{name}, at {gain.value:.2f}× [{gain.low:.2f}, {gain.high:.2f}] the full head's speed"
        )
        if others := "; ".join(row.label for row in tied if row is not best):
            return best, f"Recommended: {text}. It is the simplest in a tie with: {others}.{slower}"
        return best, f"Recommended: {text}.{slower}"

    def _obstacle(self) -> str | None:
        if FULL not in self._runs:
            return "the full head did not run"
        if len(self._runs[FULL]) < 2:
            return "one run of each cannot be told from noise, so give --repeats 2 or more"
        if (count := self._race.size) < FEWEST:
            unit = "prompts" if count == len(self._conversations) else "conversations"
            return f"an interval needs at least {FEWEST} {unit}, not {count}"
        return None

    def outputs(self) -> str:
        """Whether the rows gave the same answers, once they are filled in."""
        counts = [row.identical for row in self._rows if row.identical is not None]
        whose = "plain decoding's" if self.reference == PLAIN else f"those of {self.reference}"
        if not counts:
            return "Sampled outputs cannot be compared."
        if min(counts) == (total := len(self.first.answers)):
            return f"All outputs were identical to {whose}."
        return (
            f"Outputs were not all identical to {whose}: in the worst row, {min(counts):,} of "
            f"{total:,} were. In 16 bits, other drafts or batches can turn a near tie."
        )
