"""Showing what `rdk compare` and `rdk bench --ablate` found."""

from pathlib import Path

import rdk
from rdk_cli.console import print_json, say, show_table


def check_report_path(report: Path | None) -> None:
    """Before the long work, and so that no data file is overwritten by a slip."""
    if report and (
        report.is_dir() or (report.exists() and report.suffix.lower() not in (".html", ".htm"))
    ):
        raise rdk.RdkError(f"will not overwrite {report} with a report: name an .html file")
    if report:
        from rdk.files import check_writable

        check_writable(report)


def present(comparison: "rdk.Comparison", as_json: bool, report: Path | None) -> None:
    from rdk.evaluation import tables

    if as_json:
        print_json(comparison.to_json())
    else:
        settings = comparison.settings
        say(f"{settings['target']}: {settings['prompts']} prompts ({settings['source']})")
        show_table(*tables.main_table(comparison))
        header, rows = tables.category_table(
            comparison, intervals=len(comparison.results[0].categories) < 6
        )
        if rows and len(header) > 2:
            show_table(header, rows)
        header, rows = tables.missed_table(comparison, most=6)
        if rows:
            show_table(header, rows, left=(0, 1))
        say(tables.explanation(comparison))
        say(comparison.advice)
    if report:
        rdk.write_report(comparison, report)
        if not as_json:
            say(f"Report: {report}")
