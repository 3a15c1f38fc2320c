"""`torchlogreg export`: writes a saved model as ONNX, SQL or Python."""

from collections.abc import Sequence

from torchlogreg.cli.config.quoting import make_path
from torchlogreg.cli.config.schema import ExportSettings, convert_settings
from torchlogreg.cli.predict import load_run, read_command_values, redirect_messages
from torchlogreg.errors import InputError
from torchlogreg.report.formatting import format_text


def run_export_command(arguments: Sequence[str]) -> None:
    settings = convert_settings(read_command_values("export", arguments), ExportSettings)
    if settings.run is None or settings.output is None:
        raise InputError("export needs run=RUN_DIR, format=onnx, sql or python, and output=FILE.")
    from torchlogreg.predictor.export import export_model

    output, keep = make_path(settings.output), settings.keep or ()
    with redirect_messages(output):
        model = load_run(make_path(settings.run))
        if len(keep) == 1 and keep[0] not in model.layout.columns:
            keep = tuple(name.strip() for name in keep[0].split(","))
        export_model(model, output, settings.format, settings.dialect, settings.table, keep)
        print(f"Wrote {format_text(output)}")
