"""The work of the command `modelkiln compare`."""

from pathlib import Path
from typing import Any

from modelkiln.cli import printing, progress
from modelkiln.cli.conversion import read_options
from modelkiln.cli.processes import checked_settings
from modelkiln.contract.errors import ModelkilnError
from modelkiln.public import comparison
from modelkiln.public.errors import ConversionFailed


def compare(
    paths: list[Path], output: Path, options: str, from_flags: dict[str, Any], samples: list[Path], *, as_json: bool
) -> int:
    """The last of `paths` is the candidate."""
    checked_settings()
    *original, candidate = paths
    try:
        asked = read_options(options, from_flags)
        with progress.display() as show:
            result = comparison.compare(original, candidate, asked, samples=samples, output=output, on_progress=show)
    except ModelkilnError as error:
        report = error.report if isinstance(error, ConversionFailed) else None
        printing.print_outcome(report, as_json=as_json, status="not_run", error=error.failure.model_dump(mode="json"))
        return printing.fail(error)
    except OSError as error:
        printing.exit_on_file_error(error)
    validation, saved = result.report.validation, str(result.failing_input) if result.failing_input else None
    printing.print_outcome(result.report, as_json=as_json, status=validation.verdict, failing_input=saved)
    if not as_json:
        rows = [
            [each.name, printing.figure(each.max_abs_error), printing.figure(each.tolerance_used), _word(each.passed)]
            for each in validation.outputs
        ]
        if rows:
            printing.print_table(["Output", "Largest error", "Share of the tolerance", "Result"], rows)
        lines = [validation.reason, saved and f"The input on which they differ is in {saved}."]
        print(*map(printing.masked, filter(None, [*lines, f"{candidate}: {validation.verdict}"])), sep="\n")
    return 0 if result.passed else printing.BAD_MODEL


def _word(has_passed: bool) -> str:
    return "passed" if has_passed else "failed"
