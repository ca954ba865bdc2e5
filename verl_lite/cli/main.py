"""The `verl-lite` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from verl_lite.cli.check import check_config
from verl_lite.cli.common import add_config_arguments, config_from, exit_code_of, parse
from verl_lite.cli.doctor import add_doctor_arguments, doctor
from verl_lite.cli.evaluate import add_eval_arguments, evaluate
from verl_lite.cli.submit import add_submit_arguments, submit
from verl_lite.errors import RefusedError
from verl_lite.utils.streams import write_line


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("verl-lite", epilog="To train: python -m verl_lite.main_ppo")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    check = commands.add_parser("check", help="run the pre-flight alone, and print the batch plan")
    check.add_argument("--config-only", action="store_true", help="read no model, data or hardware")
    check.add_argument("--json", action="store_true", help="print the plan, or the refusal, as JSON")
    check.add_argument("--multirun", "-m", action="store_true", help="check every run of a sweep")
    add_config_arguments(check)
    check.set_defaults(run=_check)

    data = commands.add_parser("data", help="write a public data set in the row format")
    data.add_argument("name", choices=["gsm8k", "geo3k"])
    data.add_argument("--source", type=Path, help="a folder with the original files, in place of the hub")
    data.add_argument("--out", type=Path, required=True)
    data.set_defaults(run=_data)

    export = commands.add_parser("export", help="turn a checkpoint into a folder that from_pretrained loads")
    export.add_argument("checkpoint", type=Path, help="a global_step_N folder, or a run folder for its newest")
    export.add_argument("--out", type=Path, required=True)
    export.add_argument("--adapter", action="store_true", help="for LoRA: the adapter alone, not the merged model")
    export.add_argument("--base-model", help="where the base model is now, if it has moved and is needed")
    export.add_argument("--trust-remote-code", action="store_true", help="allow the model's own code to run")
    export.add_argument("--dtype", choices=["fp32", "bf16"], default="fp32", help="bf16 takes half the space")
    export.set_defaults(run=_export)

    evaluation = commands.add_parser("eval", help="sample and score checkpoints or models, and compare them")
    add_eval_arguments(evaluation)
    evaluation.set_defaults(run=evaluate)

    report = commands.add_parser("report", help="write report.html in the first folder")
    report.add_argument("run_dirs", type=Path, nargs="+", metavar="RUN_DIR", help="a run's folder, or a sweep's")
    report.add_argument(
        "--metric", action="append", default=[], metavar="NAME_OR_GLOB", help="also chart this; may be repeated"
    )
    report.set_defaults(run=_report)

    examination = commands.add_parser("doctor", help="try the fast paths, collectives and training on your devices")
    add_doctor_arguments(examination)
    examination.set_defaults(run=doctor)

    slurm = commands.add_parser("submit", help="check a launch, then queue it on Slurm")
    add_submit_arguments(slurm)
    slurm.set_defaults(run=submit)

    arguments = parse(parser, argv)
    return exit_code_of(lambda: arguments.run(arguments))


def _check(arguments: argparse.Namespace) -> None:
    try:
        if arguments.multirun:
            from verl_lite.cli.sweep import check_sweep, plan_sweep

            sweep = plan_sweep(arguments.overrides, arguments.config_name, arguments.config_path)
            text, summary = check_sweep(sweep, arguments.config_only)
        else:
            text, summary = check_config(config_from(arguments), arguments.config_only)
    except RefusedError as error:
        if arguments.json:
            print(json.dumps({"ok": False, "error": str(error)}, indent=2))
        raise
    write_line(json.dumps({"ok": True} | summary, indent=2) if arguments.json else text, sys.stdout)


def _data(arguments: argparse.Namespace) -> None:
    from verl_lite.data.public_sets import PUBLIC_SETS, write_public_set

    out = arguments.out.expanduser()
    for name, rows in write_public_set(PUBLIC_SETS[arguments.name], out, arguments.source).items():
        write_line(f"Wrote {rows} rows to {out / name}", sys.stdout)


def _export(arguments: argparse.Namespace) -> None:
    from verl_lite.run.export import export_checkpoint

    checkpoint = arguments.checkpoint.expanduser()
    out = arguments.out.expanduser()
    used = export_checkpoint(
        checkpoint, out, arguments.adapter, arguments.base_model, arguments.trust_remote_code, arguments.dtype
    )
    write_line(f"Exported {used} to {out}", sys.stdout)


def _report(arguments: argparse.Namespace) -> None:
    from verl_lite.report import write_report

    write_line(f"Wrote {write_report(arguments.run_dirs, arguments.metric)}", sys.stdout)
