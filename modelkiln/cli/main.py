"""The commands and their flags. Each imports its work when it runs, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="Turn trained models into ONNX, and check each result against the original.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")]
Data = Annotated[
    Path | None,
    typer.Option(file_okay=False, help="Where jobs and their files are kept.", show_default="modelkiln-data"),
]
Concurrency = Annotated[int | None, typer.Option(min=1, help="How many jobs run at once.", show_default="1")]
Paths = Annotated[list[Path], typer.Argument(exists=True, help="The model's files, folder or archive.")]
OptionsText = Annotated[str, typer.Option("--options", help="Options as JSON, or @FILE to read them from a file.")]


@app.command()
def serve(host: Host = "127.0.0.1", port: Port = 8000, data: Data = None, concurrency: Concurrency = None) -> None:
    """Run the API and a worker, with nothing else installed."""
    from modelkiln.cli import processes

    environment = processes.environment(data, concurrency)
    commands = [processes.api_command(host, port), processes.worker_command()]
    raise typer.Exit(processes.supervise(commands, environment))


@app.command()
def api(host: Host = "127.0.0.1", port: Port = 8000, data: Data = None) -> None:
    """Run only the API."""
    from modelkiln.cli import processes

    processes.become(processes.api_command(host, port), processes.environment(data, None))


@app.command()
def worker(data: Data = None, concurrency: Concurrency = None) -> None:
    """Run only a worker."""
    from modelkiln.cli import processes

    processes.become(processes.worker_command(), processes.environment(data, concurrency))


@app.command()
def convert(
    paths: Paths,
    output: Annotated[Path, typer.Option("--output", "-o", file_okay=False, help="The folder to write to.")] = Path(),
    options: OptionsText = "{}",
    samples: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="An .npz of real inputs to validate on.")
    ] = None,
) -> None:
    """Convert one model on this machine."""
    from modelkiln.cli import local

    raise typer.Exit(local.convert(paths, output, options, samples))


@app.command()
def inspect(paths: Paths, options: OptionsText = "{}") -> None:
    """Print, as JSON, what a model is, its inputs and its candidate outputs."""
    from modelkiln.cli import local

    raise typer.Exit(local.inspect(paths, options))
