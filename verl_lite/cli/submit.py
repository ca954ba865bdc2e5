"""`verl-lite submit`: checks a launch, fills a Slurm template and queues it."""

import argparse
import logging
import os
import re
import shlex
import subprocess
import sys
from itertools import filterfalse

from verl_lite.cli.common import add_config_arguments, config_from
from verl_lite.cli.doctor import doctors_config
from verl_lite.config.plan import ceil_div
from verl_lite.config.schema import Config
from verl_lite.config.secrets import masked_line, shareable
from verl_lite.config.sources import holds_secret
from verl_lite.errors import ClusterError, ConfigError
from verl_lite.resources import shipped_folder
from verl_lite.utils.redaction import redact

log = logging.getLogger("verl_lite")
SBATCH_OPTIONS = ("time", "partition", "account", "qos", "cpus-per-task", "mem", "job-name", "output")
CPUS_A_GPU = 8
GIB_A_GPU = 48
NODES_OPTION = re.compile(r"^(--nodes\b=?|-N ?)")
PYTHON_LINE = "python=${VERL_LITE_PYTHON:-python}"


def add_submit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the job script and queue nothing")
    parser.add_argument("--config-only", action="store_true", help="do not check the model, the data or the reward")
    parser.add_argument(
        "--doctor", action="store_true", help="run verl-lite doctor on the job's nodes, and no training"
    )
    for name in SBATCH_OPTIONS:
        parser.add_argument(f"--{name}", help="as in sbatch")
    parser.add_argument(
        "--sbatch", action="append", default=[], metavar="OPTION", help="any other option: --sbatch=--constraint=h100"
    )
    add_config_arguments(parser)


def submit(arguments: argparse.Namespace) -> None:
    config = doctors_config(arguments) if arguments.doctor else config_from(arguments)
    nodes = _job_nodes(arguments.sbatch, config)
    options = _sbatch_options(arguments, config, nodes)
    if not (arguments.config_only or arguments.doctor):
        from verl_lite.preflight import load_inputs
        from verl_lite.preflight.settle import settle_paths

        load_inputs(settle_paths(config))  # A login node says nothing about the job's hardware.
    words, variables = _trainer_arguments(arguments)
    if (
        config.trainer.v1.is_separate and not arguments.doctor
    ):  # The template would give the trainer every node of the job.
        words.append(f"trainer.nnodes={config.trainer.nnodes}")
    # Slurm keeps the script, and users save what --dry-run prints. The options and the environment go to sbatch alone.
    public = [_job_name(shareable(config)["trainer"]["experiment_name"]), *filter(_is_public, options)]
    script = _fill_template(nodes, public, words, arguments.doctor)
    if arguments.dry_run:
        for name, override in variables.items():
            log.warning(f"The script leaves a secret out. Before sbatch, export {name}={_without_value(override)}")
        for option in filterfalse(_is_public, options):
            log.warning(f"The script leaves a secret out. Give sbatch {masked_line(option)} yourself.")
        print(script, end="")
    else:
        print(_queue(script, [_job_name(config.trainer.experiment_name), *options], variables), end="")


def _job_name(experiment_name: str) -> str:
    """A directive is one line, and sbatch takes a backslash for an escape even within quotes."""
    return "--job-name=" + "".join(c if c.isprintable() and c != "\\" else "_" for c in redact(experiment_name))


def _is_public(option: str) -> bool:
    return masked_line(option) == option


def _without_value(override: str) -> str:
    return f"{override.partition('=')[0]}=..."


def _job_nodes(options: list[str], config: Config) -> int:
    """A separate rollout gets nodes of its own, unless the user asks for fewer, which the two groups then share."""
    groups = config.trainer.nnodes, config.actor_rollout_ref.rollout.nnodes
    nodes = sum(groups)
    for option in filter(NODES_OPTION.match, options):
        if not config.trainer.v1.is_separate:
            raise ConfigError(f"{option}: set trainer.nnodes instead, so that the batch sizes are checked against it.")
        count = NODES_OPTION.sub("", option)
        if not (count.isdecimal() and max(groups) <= (nodes := int(count)) <= sum(groups)):
            raise ConfigError(f"{option}: the trainer and the rollout need from {max(groups)} to {sum(groups)} nodes.")
    return nodes


def _sbatch_options(arguments: argparse.Namespace, config: Config, nodes: int) -> list[str]:
    """What the config implies, and then the user's own, since the last one wins."""
    named = {name: getattr(arguments, name.replace("-", "_")) for name in SBATCH_OPTIONS}
    given = [f"--{name}={value}" for name, value in named.items() if value is not None] + arguments.sbatch
    for option in given:
        if not option.startswith("-") or not option.isprintable():
            raise ConfigError(f"{option!r} is not an sbatch option. Write each as --sbatch=--name=value.")
    trainer = config.trainer
    implied = [f"--nodes={nodes}"]
    if trainer.device != "cpu":
        implied += _resources_for_gpus(config, nodes, given)
    if trainer.resume_mode != "auto":
        log.warning(f"With trainer.resume_mode={trainer.resume_mode} a requeue would start over: adding --no-requeue.")
        implied.append("--no-requeue")
    return implied + given


def _resources_for_gpus(config: Config, nodes: int, given: list[str]) -> list[str]:
    """A site's default memory is often a few GB, even for a job that has the node to itself."""

    def asked(pattern: str) -> str | None:
        return next((option for option in reversed(given) if re.match(pattern, option)), None)

    request = asked(r"--gpus|--gres=.*gpu|-G")
    gpus = config.trainer.n_gpus_per_node
    if not gpus and (count := re.search(r"(?:gpu(?::\w+)?:|[=:G] ?)(\d+)(?:,|$)", request or "")):
        gpus = ceil_div(int(count[1]), nodes if re.match(r"--gpus=|-G", request or "") else 1)
    gpus = gpus or 1
    if config.trainer.v1.is_separate and (config.trainer.n_gpus_per_node or not request):
        rollout_nodes, rollout_gpus = config.rollout_layout
        gpus = max(gpus, rollout_gpus) if nodes == config.trainer.nnodes + rollout_nodes else gpus + rollout_gpus
    options = [] if request else [f"--gpus-per-node={gpus}"]
    if not asked(r"--cpus-per-|-c"):
        options.append(f"--cpus-per-task={CPUS_A_GPU * gpus}")
    if not asked(r"--mem(=|-per-)"):
        options.append("--mem=0" if asked(r"--exclusive$") else f"--mem={GIB_A_GPU * gpus}G")
    return options


def _trainer_arguments(arguments: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """The words for the shell, and the variables that carry each override with a literal secret in place of a word."""
    config_path = [f"--config-path={arguments.config_path}"] if arguments.config_path else []
    words = [_quote(word) for word in (f"--config-name={arguments.config_name}", *config_path)]
    variables: dict[str, str] = {}
    for override in arguments.overrides:
        if holds_secret(override):
            variables[name := f"VERL_LITE_SECRET_{len(variables) + 1}"] = override
            words.append(f'"${{{name}:?must hold an override with a secret}}"')
        else:
            words.append(_quote(override))
    return words, variables


def _quote(word: str) -> str:
    """Bash's $'...' keeps a word with a newline or an escape code on one printable line."""
    if word.isprintable():
        return shlex.quote(word)
    text = "".join(
        chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word)
    )
    return f"$'{text}'"


def _fill_template(nodes: int, options: list[str], trainer_arguments: list[str], is_doctor: bool) -> str:
    name = "multi_node" if nodes > 1 else "single_node"
    lines = (shipped_folder("recipes") / "slurm" / f"{name}.sbatch").read_text().splitlines()
    directives = [line for line in lines if line.startswith("#SBATCH ")]
    body = lines[lines.index(directives[-1]) + 1 :]
    if is_doctor:
        body.insert(body.index(PYTHON_LINE), "VERL_LITE_DOCTOR=1")
    words = " \\\n  ".join(trainer_arguments)
    body[body.index(PYTHON_LINE)] = f'set -- {words} "$@"\npython={_quote(sys.executable)}'
    directives += [f"#SBATCH {shlex.quote(option)}" for option in options]
    by_name = {line.replace("'", "").partition("=")[0]: line for line in directives}
    if "#SBATCH --cpus-per-gpu" in by_name:  # sbatch refuses the two together.
        del by_name["#SBATCH --cpus-per-task"]
    return "\n".join([lines[0], *by_name.values(), *body, ""])


def _queue(script: str, options: list[str], variables: dict[str, str]) -> str:
    """The options are given again, because SBATCH_* variables outrank a script's own."""
    exports = [f"--export={os.environ.get('SBATCH_EXPORT', 'ALL')}", *options]
    export = [option for option in exports if option.startswith("--export=")][-1]
    if variables and "ALL" not in re.split("[=,]", export.upper()):
        raise ConfigError(
            f"An override holds a secret, which reaches the job through its environment, and {masked_line(export)} "
            "withholds that. Add ALL to --export, or put the secret in a config file that only you can read."
        )
    try:
        done = subprocess.run(
            ["sbatch", *options], input=script, env=os.environ | variables, stdout=subprocess.PIPE, text=True
        )
    except FileNotFoundError:
        raise ClusterError("sbatch is not on PATH. Submit from a login node, or use --dry-run.") from None
    if done.returncode:
        raise ClusterError(f"sbatch ended with code {done.returncode}. Its reason is above.")
    return done.stdout
