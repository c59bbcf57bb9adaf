"""The `card` command. It writes a file, and builds no Study."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

SHOWN_ROWS = 15


def card(
    weights: Annotated[Path, Argument(metavar="WEIGHTS", help="A checkpoint or an ONNX file.")],
    out: Annotated[Path, Option(metavar="MODEL.toml", help="The card to write.")],
    data: Annotated[
        str | None, Option(metavar="PATH", help="Labelled images of the model's own task.")
    ] = None,
    entry: Annotated[
        str | None, Option(metavar="KEY", help="Which weights, if the file holds several sets.")
    ] = None,
    device: Annotated[str | None, Option(help="cpu, cuda, cuda:1 or mps.")] = None,
    skip_corrupt: Annotated[bool, Option("--skip-corrupt", help="Skip unreadable images.")] = False,
    force: Annotated[bool, Option("--force", help="Replace the card if it exists.")] = False,
) -> None:
    """Find a checkpoint's architecture and preprocessing, and write its model card."""
    from spillover.report.formats import show
    from spillover.report.terminal import print_table
    from spillover.study.carding import command

    draft = command.card(
        weights, data, out=out, entry=entry, device=device, skip_corrupt=skip_corrupt, force=force
    )
    if tried := len(draft.evidence):
        shown = draft.evidence.head(SHOWN_ROWS).astype(object).map(lambda value: show(value, 1))
        caption = f"The best {len(shown)} of {tried}. Those that were beaten saw fewer images."
        print_table(shown, "Clean accuracy (%), with its 95% interval", caption)
    print(f"\n{draft.text()}")
    if draft.missing:
        print(f"Wrote a template, {out}. Fill in: {', '.join(draft.missing)}.")
    else:
        print(f"Wrote {out}.")
