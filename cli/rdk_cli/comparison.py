"""Showing what `rdk compare` and `rdk bench --ablate` found."""

from pathlib import Path

import rdk
from rdk_cli.console import print_json, say, show_table


def present(comparison: "rdk.Comparison", as_json: bool, report: Path | None) -> None:
    from rdk.evaluate import columns

    if as_json:
        print_json(comparison.to_json())
    else:
        settings, few = comparison.settings, len(comparison.results[0].categories) < 6
        say(f"{settings['target']}: {settings['prompts']} prompts ({settings['source']})")
        show_table(*columns.main_table(comparison))
        header, rows = columns.category_table(comparison, intervals=few)
        if rows and len(header) > 2:
            show_table(header, rows)
        header, rows = columns.missed_table(comparison, most=6)
        if rows:
            show_table(header, rows, left=(0, 1))
        say(columns.explanation(comparison))
        say(comparison.advice)
    if report:
        rdk.write_report(comparison, report)
        if not as_json:
            say(f"Report: {report}")
