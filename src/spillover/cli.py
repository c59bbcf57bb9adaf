from pathlib import Path

import typer

app = typer.Typer()


@app.callback()
def _spillover() -> None:
    """Measure what an image classifier resists, and what it lets others attack."""


@app.command()
def train(
    arch: str,
    data: str = typer.Option(),
    out: Path = typer.Option(),
    method: str = "standard",
    epochs: int | None = None,
) -> None:
    from spillover.data.sources import open_data
    from spillover.models.devices import choose_device
    from spillover.training import loop
    from spillover.training.plan import load_training_images, make_plan
    from spillover.training.recipes import TrainingOptions

    images = load_training_images(open_data(data, "train"), None, 0)
    plan = make_plan(arch, method, TrainingOptions(epochs=epochs), images)
    loop.train(plan, out, choose_device(None))


def main() -> None:
    app()
