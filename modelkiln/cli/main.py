"""The commands and their flags. Each imports its work when it runs, so that `--help` is quick."""

import io
import platform
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from modelkiln.cli.tf2onnx_flags import Tf2onnxCommand, Tf2onnxFlags

app = typer.Typer(
    help="Turn trained models into ONNX and TensorRT engines, and check each result against the original.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")]
Data = Annotated[
    Path | None,
    typer.Option(file_okay=False, help="Where jobs and their files are kept.", show_default="modelkiln-data"),
]
Concurrency = Annotated[int | None, typer.Option(min=1, help="How many jobs run at once.", show_default="1")]
OptionsText = Annotated[str, typer.Option("--options", help="Options as JSON, or @FILE to read them from a file.")]
Server = Annotated[
    str | None, typer.Option(metavar="URL", help="Run on this service. The key is read from MODELKILN_API_KEY.")
]
Samples = Annotated[
    list[Path] | None,
    typer.Option(
        exists=True,
        help="Real inputs: a picture, text, WAV, CSV or .npz file, or a folder or archive of them. It may be repeated.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the outcome as JSON.")]
Precision = Annotated[str | None, typer.Option(metavar="fp32|fp16|bf16|int8", help="The ONNX model's precision.")]
Task = Annotated[str | None, typer.Option(help="A Hugging Face model's head, such as text-classification.")]
Code = Annotated[str | None, typer.Option(metavar="true|FILE[:NAME]", help="Run the model's own code.")]
Weights = Annotated[str | None, typer.Option(help="The weights file to use, if there are several.")]
Strict = Annotated[bool, typer.Option("--strict", help="Fail on any validation warning, and on any assumption.")]


@app.callback()
def _prepare(context: typer.Context) -> None:
    # By default these signals end Python at once, and leave its temporary files behind.
    for number in filter(None, (signal.SIGTERM, getattr(signal, "SIGHUP", None))):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe on Windows has an encoding with few characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    if context.invoked_subcommand in ("serve", "api", "worker", "doctor") and platform.system() != "Linux":
        sys.exit(f"`modelkiln {context.invoked_subcommand}` needs Linux, so run it there, in WSL or in a container.")


def _given(*, strict: bool, **named: Any) -> dict[str, Any]:
    """The options that flags have set."""
    return {key: value for key, value in (named | {"validation": strict and {"strict": True}}).items() if value}


def _existing(paths: list[Path] | None) -> list[Path] | None:
    for path in paths or ():
        if not (path.exists() or str(path).startswith("hf:")):
            raise typer.BadParameter(f"Path {str(path)!r} does not exist.")
    return paths


_MODEL = typer.Argument(
    callback=_existing, help="The model's files, folder or archive, or hf:OWNER/NAME.", show_default=False
)


def _flag(name: str, meaning: str, *aliases: str) -> Any:
    return typer.Option(name, *aliases, help=f"As for tf2onnx: {meaning}", show_default=False)


@app.command()
def serve(host: Host = "127.0.0.1", port: Port = 8000, data: Data = None, concurrency: Concurrency = None) -> None:
    """Run the API and a worker, with nothing else installed."""
    from modelkiln.cli import processes

    environment = processes.environment(data, concurrency)
    raise typer.Exit(
        processes.supervise([(processes.api_command(host, port), environment), *processes.workers(environment)])
    )


@app.command()
def api(host: Host = "127.0.0.1", port: Port = 8000, data: Data = None) -> None:
    """Run only the API."""
    from modelkiln.cli import processes

    processes.exec_process(processes.api_command(host, port), processes.environment(data, None))


@app.command()
def worker(data: Data = None, concurrency: Concurrency = None) -> None:
    """Run only a worker."""
    from modelkiln.cli import processes

    processes.exec_process(processes.worker_command(), processes.environment(data, concurrency))


@app.command(cls=Tf2onnxCommand)
def convert(
    paths: Annotated[list[Path] | None, _MODEL] = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to, or one .onnx file.")] = Path(),
    options: OptionsText = "{}",
    samples: Samples = None,
    server: Server = None,
    as_json: AsJson = False,
    each: Annotated[
        bool, typer.Option("--each", help="Each path is a model, and gets a subfolder of --output.")
    ] = False,
    precision: Precision = None,
    target: Annotated[str | None, typer.Option(metavar="tensorrt|cpu", help="Where the result will run.")] = None,
    quantization: Annotated[
        str | None, typer.Option(metavar="static|dynamic", help="With int8: dynamic needs no samples.")
    ] = None,
    embed: Annotated[
        bool,
        typer.Option(
            "--embed-preprocessing", help="Add preprocessing to the model, so it takes uint8 images of any size."
        ),
    ] = False,
    tensorrt: Annotated[bool, typer.Option("--tensorrt", help="Also build a TensorRT engine.")] = False,
    task: Task = None,
    code: Code = None,
    weights: Weights = None,
    strict: Strict = False,
    fixed_batch: Annotated[bool, typer.Option("--fixed-batch", help="Leave a fixed batch size as it is.")] = False,
    no_optimize: Annotated[bool, typer.Option("--no-optimize", help="Leave the graph as it was exported.")] = False,
    source: Annotated[
        Path | None, _flag("--saved-model", "the model.", "--graphdef", "--input", "--keras", "--tflite")
    ] = None,
    checkpoint: Annotated[Path | None, _flag("--checkpoint", "a checkpoint's .meta file.")] = None,
    tfjs: Annotated[
        Path | None, _flag("--tfjs", "a TensorFlow.js model.json, whose weight shards are included.")
    ] = None,
    inputs: Annotated[str | None, _flag("--inputs", "x:0[1,224,224,3],y:0")] = None,
    outputs: Annotated[str | None, _flag("--outputs", "tensor names.")] = None,
    opset: Annotated[int | None, _flag("--opset", "the ONNX opset.")] = None,
    signature: Annotated[str | None, _flag("--signature_def", "a SavedModel's signature.")] = None,
    tag: Annotated[str | None, _flag("--tag", "a SavedModel's tags.")] = None,
    rename_inputs: Annotated[str | None, _flag("--rename-inputs", "new names, in order.")] = None,
    rename_outputs: Annotated[str | None, _flag("--rename-outputs", "new names, in order.")] = None,
    inputs_as_nchw: Annotated[str | None, _flag("--inputs-as-nchw", "inputs to make channels-first.")] = None,
    outputs_as_nchw: Annotated[str | None, _flag("--outputs-as-nchw", "outputs to make channels-first.")] = None,
) -> None:
    """Convert a model. Exits with 1 if the model or the options fail, and 3 if the service cannot be used."""
    if not (paths or source or checkpoint or tfjs):
        raise typer.BadParameter("Name the model's files, folder or archive.")
    if each and (source or checkpoint or tfjs or output.suffix in (".onnx", ".plan")):
        raise typer.BadParameter("With --each, list the models as arguments, and name a folder in --output.")
    from modelkiln.cli import conversion

    named: dict[str, Any] = {"inputs": inputs, "outputs": outputs, "opset": opset, "signature": signature, "tag": tag}
    named |= {"rename_inputs": rename_inputs, "rename_outputs": rename_outputs}
    named |= {"inputs_as_nchw": inputs_as_nchw, "outputs_as_nchw": outputs_as_nchw}
    named |= {"target": target, "quantization": quantization, "preprocess": embed and {"embed": True}}
    given = _given(
        **named, precision=precision, tensorrt=tensorrt, task=task, code=code, weights=weights, strict=strict
    )
    given |= {key: False for key, is_off in (("dynamic_batch", fixed_batch), ("optimize", no_optimize)) if is_off}
    request, work = (
        conversion.Request(options, given, samples or [], server),
        conversion.convert_each if each else conversion.convert,
    )
    raise typer.Exit(
        work([*(paths or []), *Tf2onnxFlags(source, checkpoint, tfjs).paths()], output, request, as_json=as_json)
    )


@app.command()
def compare(
    paths: Annotated[
        list[Path],
        typer.Argument(
            callback=_existing,
            metavar="ORIGINAL... CANDIDATE.onnx",
            help="The original's files, folder or archive, or hf:OWNER/NAME; and then the ONNX model.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", file_okay=False, help="The folder in which to save an input that fails.")
    ] = Path(),
    options: OptionsText = "{}",
    samples: Samples = None,
    as_json: AsJson = False,
    precision: Precision = None,
    task: Task = None,
    code: Code = None,
    weights: Weights = None,
    strict: Strict = False,
) -> None:
    """Check an ONNX model that was made elsewhere against its original. Exits with 0 only if it has passed."""
    if len(paths) < 2:
        raise typer.BadParameter("Name the original, and then the ONNX model.")
    from modelkiln.cli import comparison

    given = _given(precision=precision, task=task, code=code, weights=weights, strict=strict)
    raise typer.Exit(comparison.compare(paths, output, options, given, samples or [], as_json=as_json))


@app.command()
def inspect(paths: Annotated[list[Path], _MODEL], options: OptionsText = "{}", server: Server = None) -> None:
    """Print, as JSON, what a model is, its inputs and its candidate outputs."""
    from modelkiln.cli import conversion

    raise typer.Exit(conversion.inspect(paths, options, server))


@app.command()
def doctor(data: Data = None) -> None:
    """Check that this machine and its settings can do the job."""
    from modelkiln.cli import diagnosis

    raise typer.Exit(diagnosis.run(data))
