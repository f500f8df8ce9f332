"""The report subcommand. It imports what it needs when it runs, so --help is quick."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from vllm_calib.cli import command


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "report", help="say what a run found, and whether it had enough data", allow_abbrev=False
    )
    parser.set_defaults(action=_report)
    parser.add_argument("run", metavar="RUN", help="a run's folder")
    parser.add_argument("--out", metavar="FILE.html", type=Path, help="also write a page")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the summary")


def _report(arguments: argparse.Namespace) -> None:
    from vllm_calib.reports.findings import findings
    from vllm_calib.reports.page import check_target, write_page
    from vllm_calib.reports.sections import sections
    from vllm_calib.reports.terminal import as_text
    from vllm_calib.store.run import open_run

    if out := arguments.out:
        check_target(out)
    found = findings(open_run(arguments.run))
    parts = sections(found)
    if out:
        write_page(parts, out)
    command.show(json.dumps(found, allow_nan=False) if arguments.json else as_text(parts))
    if out:
        print(f"Wrote {out}", file=sys.stderr)
