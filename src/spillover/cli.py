"""The command line: arguments become one Study. Heavy imports wait until a command runs."""

import atexit
import errno
import gc
import os
import sys
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

import spillover
from spillover import cli_card
from spillover.errors import SpilloverError

if TYPE_CHECKING:
    from spillover.report.results import Results
    from spillover.study.study import Study


class _Command(TyperCommand):
    """A flag that takes one value is refused when it repeats, since only the last would count."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for flag in given:
            if given.count(flag) > 1 and not (flag.multiple or getattr(flag, "is_flag", False)):
                raise SpilloverError(f"{flag.opts[0]} takes one value, and was given several.")
        return super().parse_args(ctx, args)


app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

MODEL = "A timm name, a name from `spillover models`, a trained folder or a card."
DATA = "Class folders, images with a CSV, Parquet, .npz, or a torchvision download."
Models = Annotated[list[str], Argument(metavar="MODEL...", help=MODEL)]
OneModel = Annotated[str, Argument(metavar="MODEL", help=MODEL)]
Data = Annotated[str, Option(metavar="PATH", help=DATA)]
MaybeData = Annotated[str | None, Option(metavar="PATH", help=DATA)]
Out = Annotated[Path, Option(metavar="DIR", help="Where to write. The same command resumes it.")]
MaybeOut = Annotated[Path | None, Option(metavar="DIR", help="Where to write.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the jobs and their cost.")]
Attacks = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Such as pgd, mig,path_points=8 or module:function. Repeats."),
]
Budgets = Annotated[
    list[str] | None, Option(metavar="E", help="A budget: 16/255, or 0.5 in L2. Repeats.")
]
Norm = Annotated[str | None, Option(metavar="linf|l2", help="Of the budgets. Default linf.")]
Defences = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="Also score behind jpeg, bit-depth, resize-pad, feature-distillation, smoothing or "
        "module:function, as in jpeg,quality=50. Repeats.",
    ),
]
Steps = Annotated[int | None, Option(help="Steps of each attack that takes them.")]
Limit = Annotated[int | None, Option(help="A seeded sample, with the classes in proportion.")]
Size = Annotated[int | None, Option(metavar="PIXELS", help="The side of the images.")]
Resize = Annotated[
    str | None,
    Option(
        metavar="crop|squash",
        help="How images reach that size, as in crop,fraction=0.875. Default: as the models do.",
    ),
]
Seed = Annotated[int | None, Option(help="Default 0.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:1 or mps. Default: the best here.")]
Precision = Annotated[str | None, Option(metavar="auto|fp32|bf16", help="fp32 is the plain path.")]
Floats = Annotated[bool, Option("--floats", help="Score examples without rounding to 8 bits.")]
SkipCorrupt = Annotated[bool, Option("--skip-corrupt", help="Skip and list unreadable images.")]
AllowChance = Annotated[bool, Option("--allow-chance", help="Go on when labels look wrong.")]
ClassOrder = Annotated[
    str | None, Option(metavar="text|numeric|caseless", help="How the model sorts class names.")
]


class _FailedGateError(Exception):
    """The one cause of exit status 1."""


def _keywords(arguments: dict[str, Any], **renamed: str) -> dict[str, Any]:
    """A command's flags as the Python function's keywords; unset ones keep its defaults."""
    renamed |= {"attack": "attacks"}
    given = {k: v for k, v in arguments.items() if v is not None and v is not False}
    return {renamed.get(name, name): value for name, value in given.items()}


def _is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def _show(results: "Results", as_json: bool = False) -> None:
    from spillover.report.terminal import print_results

    card = results.scorecard
    if _is_first_rank():
        print(card.to_json()) if as_json and card else print_results(results)
    if card and not card.passed:
        raise _FailedGateError


def _show_cost(study: "Study") -> None:
    from spillover.report.terminal import print_estimate

    print_estimate(study.estimate())


def _needed(out: Path | None) -> Path:
    if out is None:
        raise SpilloverError("Give --out, or --dry-run.")
    return out


def _print_version(asked: bool) -> None:
    if asked:
        print(f"spillover {spillover.__version__}")
        raise typer.Exit


@app.callback()
def _spillover(
    version: Annotated[bool, Option("--version", callback=_print_version, is_eager=True)] = False,
) -> None:
    """Measure what an image classifier resists, and what it lets others attack."""


@app.command(cls=_Command)
def demo(out: Out = Path("runs/demo"), device: Device = None, precision: Precision = None) -> None:
    """The whole study in small: train six digit models, attack them, report."""
    overrides = _keywords({"device": device, "precision": precision})
    _show(spillover.Study.from_file("demo", overrides).run(out))


@app.command(cls=_Command)
def run(
    study: Annotated[str, Argument(metavar="STUDY.toml|PRESET")],
    out: MaybeOut = None,
    data: MaybeData = None,
    dry_run: DryRun = False,
    override: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Such as training.epochs=1. Repeats."),
    ] = None,
    norm: Norm = None,
    defence: Defences = None,
    steps: Steps = None,
    limit: Limit = None,
    size: Size = None,
    seed: Seed = None,
    device: Device = None,
    precision: Precision = None,
    floats: Floats = False,
    skip_corrupt: SkipCorrupt = False,
    allow_chance: AllowChance = False,
    class_order: ClassOrder = None,
) -> None:
    """Run a study file, or a preset.

    Presets: cifar10, demo, paper, paper-benchmark, paper-full, public, transferattack.
    """
    overrides = _keywords(locals())
    from spillover.settings import parse_value

    for own in ("study", "out", "dry_run", "override"):
        overrides.pop(own, None)
    for setting in override or ():
        key, equals, value = setting.partition("=")
        if not equals:
            raise SpilloverError(f"--set takes KEY=VALUE, not '{setting}'.")
        overrides[key.strip()] = parse_value(value.strip())
    if dry_run:
        _show_cost(spillover.Study.from_file(study, overrides))
    else:
        _show(spillover.Study.from_file(study, overrides).run(_needed(out)))


@app.command(cls=_Command)
def transfer(
    target: Annotated[list[str], Option(metavar="MODEL", help=f"{MODEL} Repeats.")],
    out: Out,
    data: MaybeData = None,
    surrogate: Annotated[
        list[str] | None, Option(metavar="MODEL", help="Repeats. A+B is an ensemble.")
    ] = None,
    examples: Annotated[
        list[str] | None, Option(metavar="PATH", help="A set crafted elsewhere. Repeats.")
    ] = None,
    lossy: Annotated[bool, Option("--lossy", help="JPEG examples may pass their budget.")] = False,
    passes: Annotated[int | None, Option(help="Give every attack this many an image.")] = None,
    attack_seed: Annotated[
        list[int] | None, Option(help="Run each random attack once for each. Repeats.")
    ] = None,
    targeted: Annotated[
        bool, Option("--targeted", help="The examples aim at the target column of --data.")
    ] = False,
    attack: Attacks = None,
    eps: Budgets = None,
    norm: Norm = None,
    defence: Defences = None,
    steps: Steps = None,
    limit: Limit = None,
    size: Size = None,
    resize: Resize = None,
    seed: Seed = None,
    device: Device = None,
    precision: Precision = None,
    floats: Floats = False,
    skip_corrupt: SkipCorrupt = False,
    allow_chance: AllowChance = False,
    class_order: ClassOrder = None,
) -> None:
    """Craft on each surrogate and score on each target.

    The default is mig-fast at 16/255.
    """
    keywords = _keywords(
        locals(), surrogate="surrogates", target="targets", attack_seed="attack_seeds"
    )
    facts = {fact: keywords.pop(fact, False) for fact in ("lossy", "targeted")}
    if examples:
        keywords["examples"] = [{"path": path} | facts for path in examples]
    elif targeted:
        raise SpilloverError(
            "--targeted is for --examples. To aim an attack, use NAME,targeted=true."
        )
    _show(spillover.transfer(**keywords))


@app.command(cls=_Command)
def robustness(
    models: Models,
    data: Data,
    out: Out,
    attack: Attacks = None,
    eps: Budgets = None,
    norm: Norm = None,
    defence: Defences = None,
    steps: Steps = None,
    limit: Limit = None,
    size: Size = None,
    resize: Resize = None,
    seed: Seed = None,
    device: Device = None,
    precision: Precision = None,
    floats: Floats = False,
    skip_corrupt: SkipCorrupt = False,
    allow_chance: AllowChance = False,
    class_order: ClassOrder = None,
) -> None:
    """White-box accuracy, clean and under attack.

    The default is cascade at 1/255 to 5/255.
    """
    keywords = _keywords(locals())
    _show(spillover.robustness(**keywords))


@app.command(cls=_Command)
def craft(
    model: OneModel,
    data: Data,
    out: Out,
    attack: Attacks = None,
    eps: Budgets = None,
    norm: Norm = None,
    steps: Steps = None,
    limit: Limit = None,
    size: Size = None,
    resize: Resize = None,
    seed: Seed = None,
    device: Device = None,
    precision: Precision = None,
    skip_corrupt: SkipCorrupt = False,
    allow_chance: AllowChance = False,
    class_order: ClassOrder = None,
) -> None:
    """Write examples as PNG, with labels and a manifest.

    The default is mig-fast at 16/255.
    """
    keywords = _keywords(locals())
    _show(spillover.craft(**keywords))


@app.command(cls=_Command)
def train(
    arch: Annotated[
        str, Argument(metavar="ARCH|MODEL", help="An architecture, or a MODEL to fine-tune.")
    ],
    data: Data,
    out: Out,
    method: Annotated[str, Option(metavar="standard|free|pgd|trades|free-ig")] = "standard",
    recipe: Annotated[
        str | None, Option(metavar="quick|fine-tune|few-photos|paper-cnn|paper-vit")
    ] = None,
    pretrained: Annotated[bool, Option("--pretrained", help="Fine-tune public weights.")] = False,
    epochs: Annotated[int | None, Option(help="Passes over the data.")] = None,
    replays: Annotated[int | None, Option(help="Updates on each batch. Default 4.")] = None,
    eps: Annotated[str | None, Option(metavar="E", help="Default 2/255.")] = None,
    norm: Norm = None,
    step_size: Annotated[str | None, Option(metavar="E", help="Of the perturbation.")] = None,
    path_points: Annotated[int | None, Option(help="For free-ig. Default 16.")] = None,
    batch_size: Annotated[int | None, Option(help="Over all ranks.")] = None,
    learning_rate: float | None = None,
    patience: Annotated[int | None, Option(help="Epochs without a lower held-out loss.")] = None,
    stop_at_accuracy: Annotated[float | None, Option(help="Held-out, in percent.")] = None,
    no_flip: Annotated[bool, Option("--no-flip", help="For digits and text.")] = False,
    limit: Limit = None,
    size: Size = None,
    seed: Seed = None,
    device: Device = None,
    precision: Precision = None,
    skip_corrupt: SkipCorrupt = False,
    allow_chance: AllowChance = False,
    class_order: ClassOrder = None,
) -> None:
    """Train a model. Its folder is a MODEL for the other commands."""
    keywords = _keywords(locals())
    keywords["flip"] = not keywords.pop("no_flip", False)
    folder = spillover.train(**keywords)
    if _is_first_rank():
        from spillover.models.trained_format import read_description
        from spillover.report.page import training_finding

        print(*training_finding(read_description(folder)), f"Model: {folder}", sep="\n")


@app.command(cls=_Command)
def audit(
    model: Models,
    data: Data,
    out: MaybeOut = None,
    dry_run: DryRun = False,
    panel: Annotated[list[str] | None, Option(metavar="MODEL", help="Repeats.")] = None,
    train_panel: Annotated[
        bool, Option("--train-panel", help="Train ST and AT twins on part of the data.")
    ] = False,
    panel_minutes: Annotated[
        float | None, Option(help="The time that --train-panel may take. Default 15.")
    ] = None,
    backbone: Annotated[
        list[str] | None, Option(metavar="ARCH", help="What --train-panel trains. Repeats.")
    ] = None,
    min_resistance: Annotated[
        float | None, Option(metavar="PERCENT", help="Gate on the worst case.")
    ] = None,
    max_propensity: Annotated[
        float | None, Option(metavar="PERCENT", help="Gate on the mean success rate.")
    ] = None,
    min_clean: Annotated[float | None, Option(metavar="PERCENT", help="Gate on accuracy.")] = None,
    min_white_box: Annotated[
        float | None, Option(metavar="PERCENT", help="Gate on accuracy at --white-box-eps.")
    ] = None,
    white_box_eps: Annotated[str | None, Option(metavar="E")] = None,
    max_regression: Annotated[
        float | None, Option(metavar="POINTS", help="Gate on being no worse than the other MODELs.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the scorecard as JSON.")] = False,
    attack: Attacks = None,
    eps: Budgets = None,
    norm: Norm = None,
    defence: Defences = None,
    steps: Steps = None,
    limit: Limit = None,
    size: Size = None,
    resize: Resize = None,
    seed: Seed = None,
    device: Device = None,
    precision: Precision = None,
    skip_corrupt: SkipCorrupt = False,
    allow_chance: AllowChance = False,
    class_order: ClassOrder = None,
) -> None:
    """What a model resists, and what it lets others attack.

    Further models stand beside the first. The exit status is 1 if the first fails a gate.
    """
    keywords = _keywords(locals())
    from spillover.study.commands import audit_study

    for own in ("as_json", "dry_run", "out"):
        keywords.pop(own, None)
    keywords["train_panel"] = keywords.pop("backbone", train_panel)
    if dry_run:
        _show_cost(audit_study(**keywords))
    else:
        _show(spillover.audit(**keywords, out=_needed(out)), as_json)


@app.command(cls=_Command)
def harden(
    model: OneModel,
    data: Data,
    out: MaybeOut = None,
    dry_run: DryRun = False,
    panel: Annotated[
        list[str] | None, Option(metavar="MODEL", help="To learn from and be judged by. Repeats.")
    ] = None,
    judge: Annotated[
        list[str] | None, Option(metavar="MODEL", help="Default: half of the panel. Repeats.")
    ] = None,
    max_clean_loss: Annotated[float | None, Option(metavar="POINTS", help="Default 3.")] = None,
    updates: Annotated[int | None, Option(help="Of the weights. Default 3,500.")] = None,
    learning_rate: float | None = None,
    no_flip: Annotated[bool, Option("--no-flip", help="For digits and text.")] = False,
    eps: Annotated[str | None, Option(metavar="E", help="Default 8/255.")] = None,
    norm: Norm = None,
    limit: Annotated[int | None, Option(help="Images to judge on. Default 1,000.")] = None,
    size: Size = None,
    seed: Seed = None,
    device: Device = None,
    precision: Precision = None,
    skip_corrupt: SkipCorrupt = False,
    allow_chance: AllowChance = False,
    class_order: ClassOrder = None,
) -> None:
    """Fine-tune a model against transferred examples. Its folder is then a MODEL."""
    keywords = _keywords(locals(), judge="judges")
    from spillover.report.terminal import print_estimate
    from spillover.study.hardening.cost import estimate
    from spillover.study.hardening.setup import Setup

    keywords["flip"] = not no_flip
    for own in ("no_flip", "dry_run", "out"):
        keywords.pop(own, None)
    if dry_run:
        print_estimate(estimate(Setup(**keywords)))
    else:
        _show(spillover.harden(**keywords, out=_needed(out)))


@app.command(cls=_Command)
def explain(
    models: Models,
    data: Data,
    out: Out,
    path_points: Annotated[int | None, Option(help="Default 20.")] = None,
    limit: Limit = None,
    size: Size = None,
    resize: Resize = None,
    seed: Seed = None,
    device: Device = None,
    precision: Precision = None,
    skip_corrupt: SkipCorrupt = False,
    allow_chance: AllowChance = False,
    class_order: ClassOrder = None,
) -> None:
    """Integrated-gradient maps, and how alike the models are."""
    keywords = _keywords(locals())
    _show(spillover.explain(**keywords))


app.command(cls=_Command)(cli_card.card)


@app.command(cls=_Command)
def report(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Rebuild a run's report, without loading a model."""
    from spillover.report.page import rebuild_report

    print(f"Report: {rebuild_report(folder)}")


@app.command(cls=_Command)
def models() -> None:
    """List the architectures and models that have a name here."""
    from spillover.models.catalogue import catalogue
    from spillover.report.formats import show
    from spillover.report.terminal import print_table

    shown = catalogue().astype(object).map(lambda value: show(value, 2))
    print_table(shown, caption="Any timm name works too, and transformers:OWNER/MODEL.")


@app.command(cls=_Command)
def attacks() -> None:
    """List each attack and part, with its kind, its passes and its source."""
    from spillover.attacks.catalogue import catalogue
    from spillover.report.formats import show
    from spillover.report.terminal import print_table

    shown = catalogue().drop(columns="summary").astype(object).map(lambda value: show(value, 0))
    print_table(shown, caption="Parts combine, as in dim+tim+sgm. Passes are for each image.")


def main() -> None:
    # Importing torch makes a million lasting objects, and collecting them is a fifth of that time.
    gc.set_threshold(20_000)
    atexit.register(_skip_last_collection)
    SpilloverError.names_flags = True
    try:
        app()
    except _FailedGateError:
        sys.exit(1)
    except SystemExit as stop:
        # typer exits with 1 on a closed pipe or an abort.
        sys.exit(2 if stop.code == 1 else stop.code)
    except SpilloverError as error:
        _fail(str(error))
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        advice = " Finished work is kept: free some space and run the same command again."
        _fail(f"{error}.{advice * full}")
    except Exception:
        traceback.print_exc()
        _fail("the command stopped on the unexpected error above.")
    finally:
        SpilloverError.names_flags = False


def _skip_last_collection() -> None:
    # Triton, which timm imports on Linux, prints a page of leaks unless its objects are collected.
    if "triton" not in sys.modules:
        gc.freeze()


def _fail(message: str) -> None:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)
