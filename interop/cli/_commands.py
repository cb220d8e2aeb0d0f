"""The commands, their options and their exit codes."""

import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from interop._destinations import TITLES, check_destination, choose_format
from interop._errors import InteropError, MissingExtraError
from interop._tolerance import TOLERANCE
from interop.cli._terminal import in_command_terms, progress, say

MISMATCH, USAGE, REFUSED, NOT_VERIFIED = 1, 2, 3, 4
_WORDS = {"True": True, "False": False, "None": None}

app = typer.Typer(
    help="Inspect, convert and verify trained recurrent networks.",
    epilog=(
        "Exit codes: 0 done; 1 the outputs differ; 2 wrong usage; 3 a file cannot be read or "
        "written; 4 a package is missing, or nothing could be verified."
    ),
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Source = Annotated[
    Path,
    typer.Argument(help="A Keras, TensorFlow, PyTorch, ONNX or jaxrnn file, folder or prefix."),
]
Architecture = Annotated[
    Path | None, typer.Option(help="Keras's JSON, or a TensorFlow graph, for a file of weights.")
]
AssumeDefaults = Annotated[
    bool,
    typer.Option("--assume-defaults", help="Take the writer's defaults for what is not recorded."),
]
Settings = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="NAME=VALUE",
        help="An option that is not recorded: forget_bias=0, or lstm_1.activation=relu.",
    ),
]
LayerName = Annotated[
    str | None, typer.Option(metavar="NAME", help="Only this recurrent layer of the source.")
]
Tolerance = Annotated[float, typer.Option(min=0, help="The largest error that passes.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        say(f"jaxrnn {version('jaxrnn')}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def inspect(
    source: Source,
    architecture: Architecture = None,
    settings: Settings = None,
    # Accepted and without effect, so that the options of `convert` can be reused here.
    assume_defaults: Annotated[bool, typer.Option("--assume-defaults", hidden=True)] = False,
    as_json: AsJson = False,
) -> None:
    """List a file's layers, their options, and what it does not record."""
    from interop import _native as native
    from interop._files import as_path
    from interop._hints import Hints
    from interop._load import read
    from interop.cli._summary import show, summarise

    # Nothing is run, so an open option is shown as such and does not stop the listing.
    hints = Hints(architecture=architecture, values=_values(settings), assume_defaults=True)
    summary = summarise(read(source, hints), native=native.recognises(as_path(source, "source")))
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        show(summary)


@app.command()
def convert(
    source: Source,
    destination: Annotated[
        Path,
        typer.Argument(
            help="Ends in .safetensors (jaxrnn), .keras (Keras 3), .h5 (Keras 2), .ckpt (TF1), "
            ".pt (PyTorch), or in nothing (SavedModel)."
        ),
    ],
    format: Annotated[
        str | None,
        typer.Option("--format", "--to", help=f"Overrides the suffix: {', '.join(TITLES)}."),
    ] = None,
    architecture: Architecture = None,
    settings: Settings = None,
    assume_defaults: AssumeDefaults = False,
    layer: LayerName = None,
    lengths: Annotated[
        bool | None, typer.Option(help="Give exported layers an input for lengths, or none.")
    ] = None,
    lstm_scope: Annotated[
        str, typer.Option(help="The LSTM's name in a TF1 checkpoint.")
    ] = "lstm_cell",
    verify: Annotated[bool, typer.Option(help="Run the source in its own framework first.")] = True,
    tolerance: Tolerance = TOLERANCE,
    force: Annotated[bool, typer.Option("--force", "-f", help="Replace the destination.")] = False,
) -> None:
    """Verify a model and write it in another format."""
    reading = _reading(architecture, settings, assume_defaults)
    chosen = choose_format(destination, format)
    check_destination(destination, chosen, overwrite=force)
    if destination.resolve() == source.resolve():
        raise InteropError(f"{destination} is the source. Choose another name, and keep both.")
    from interop import export, load
    from interop.cli._summary import remarks
    from interop.verification import compare, record

    recording, details = None, []
    unverified: str | None = "NOT verified against the source, because of --no-verify."
    if verify:
        try:
            recording = record(source, progress=progress, **reading)
        except MissingExtraError as error:
            unverified = f"NOT verified against the source. {error}"
    with progress(f"Loading {source}"):
        model = load(source, **reading)
    if layer is not None and layer not in model.layers:
        raise InteropError(f"{source} has no layer {layer!r}. Choose from {list(model.layers)}.")
    if recording is not None:
        with progress("Comparing"):
            report = compare(recording, model, layer=layer, tolerance=tolerance)
        details = report.lines()
        unverified = None if report.comparisons else details.pop(0)
        if report.failures:
            say(*details)
            _fail(f"jaxrnn does not compute what {source} does, so nothing was written.", MISMATCH)
    with progress(f"Writing {destination}"):
        written = export(
            model if layer is None else model.layers[layer],
            destination,
            format=chosen,
            lengths=lengths,
            lstm_scope=lstm_scope,
            overwrite=force,
        )
    say(*(f"Assumed {a.layer}.{a.option}={a.value!r}." for a in model.assumptions if not a.given))
    say(*remarks(model.refused, model.notes), *details, *written.lines())
    if unverified:
        say(unverified)


@app.command()
def verify(
    source: Source,
    converted: Annotated[
        Path | None, typer.Argument(help="By default, what jaxrnn loads from the source.")
    ] = None,
    architecture: Architecture = None,
    settings: Settings = None,
    assume_defaults: AssumeDefaults = False,
    layer: LayerName = None,
    tolerance: Tolerance = TOLERANCE,
    as_json: AsJson = False,
) -> None:
    """Compare a converted file with its source, in its own framework."""
    reading = _reading(architecture, settings, assume_defaults)
    with progress(f"Verifying {source}"):
        from interop import verification

        report = verification.verify(source, converted, layer=layer, tolerance=tolerance, **reading)
    if as_json:
        comparisons = [
            vars(one) | {"error": one.error if math.isfinite(one.error) else None}
            for one in report.comparisons
        ]
        print(json.dumps({"ok": report.ok, **vars(report), "comparisons": comparisons}, indent=2))
    else:
        say(*report.lines())
    if not report.ok:
        sys.exit(MISMATCH if report.failures else NOT_VERIFIED)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs one command and exits."""
    # A few short sequences need no accelerator, and both frameworks would reserve all of one.
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")
    try:
        app(arguments, prog_name="jaxrnn")
    except MissingExtraError as error:
        _fail(error, NOT_VERIFIED)
    except (InteropError, OSError) as error:
        _fail(error, REFUSED)
    except MemoryError:
        _fail("There is not enough memory for this model. Try --no-verify.", REFUSED)


def _fail(message: object, code: int) -> NoReturn:
    say(f"Error: {in_command_terms(message)}", error=True)
    sys.exit(code)


def _reading(architecture: Path | None, settings: list[str] | None, assume: bool) -> dict[str, Any]:
    return {"architecture": architecture, "values": _values(settings), "assume_defaults": assume}


def _values(settings: list[str] | None) -> dict[str, Any]:
    values = {}
    for setting in settings or ():
        name, _, text = (part.strip() for part in setting.rpartition("="))
        if not name or not text:
            _fail(f"--set takes NAME=VALUE, such as forget_bias=0, and got {setting!r}.", USAGE)
        try:
            values[name] = _WORDS[text] if text in _WORDS else json.loads(text)
        except ValueError:
            values[name] = text
    return values
