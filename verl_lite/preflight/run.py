"""The whole pre-flight, cheapest checks first."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from verl_lite.config.plan import describe_plan
from verl_lite.config.rules import check_rules
from verl_lite.config.schema import Config
from verl_lite.config.secrets import remember_secrets
from verl_lite.config.violations import as_text
from verl_lite.data.picture_sources import PicturesAreOff
from verl_lite.devices.memory import GIB
from verl_lite.preflight.agent import describe_agent
from verl_lite.preflight.inputs import load_inputs
from verl_lite.preflight.machine import check_shared_memory, device_bytes, host_bytes
from verl_lite.preflight.memory.choices import Choices, choose_for_memory
from verl_lite.preflight.memory.estimate import Estimate
from verl_lite.preflight.memory.refusal import Hardware, check_memory, check_memory_on_cpu
from verl_lite.preflight.models import describe_path
from verl_lite.preflight.notices import describe_reference, likely_mistakes
from verl_lite.preflight.outputs import check_best_metric, check_dump_folders, check_folders
from verl_lite.preflight.plugins import settle_plugins
from verl_lite.preflight.reward_model import settle_reward_model
from verl_lite.preflight.settle import settle_hardware, settle_paths, settle_reward_functions
from verl_lite.preflight.vllm import settle_engine
from verl_lite.reward.function import Function
from verl_lite.run.context import Inputs, RunContext
from verl_lite.run.manifest import saved_state
from verl_lite.run.stored_settings import with_stored_settings

log = logging.getLogger("verl_lite")
Load = Callable[[Config, tuple[Function, ...]], Inputs]


@dataclass(frozen=True)
class Preflight:
    context: RunContext
    memory_gib: float

    def describe(self) -> str:
        config = self.context.config
        inputs = self.context.inputs
        trainer = config.trainer
        roles = config.actor_rollout_ref
        lora = ", LoRA" if roles.model.uses_lora else ""
        algorithm = f"{config.algorithm.adv_estimator}, {roles.actor.policy_loss.loss_mode} loss"
        facts = {
            "model": f"{roles.model.path} ({inputs.actor.parameters / 1e6:,.1f}M parameters{lora})",
            "layout": describe_path(inputs.actor),
            "model notes": f"\n{'':18}".join(inputs.actor.remarks),
            "devices": f"{trainer.nnodes} x {trainer.n_gpus_per_node} {trainer.device}, {trainer.precision}",
            "memory": f"roughly {self.memory_gib:.1f} GiB a device (an estimate)",
            "algorithm": "distillation alone" if config.distillation.is_alone else algorithm,
            "KL reference": describe_reference(config),
            "teachers": ", ".join(teacher.source.path for teacher in inputs.teachers.values()),
            "rollout": roles.rollout.name,
            "data": f"{len(inputs.train):,} training and {len(inputs.val):,} validation prompts",
            "encoding": ", ".join(sorted({*inputs.train.encodings, *inputs.val.encodings})),
            **self._describe_sources(),
            "judge": inputs.judge and inputs.judge.model.source.path,
            "run folder": trainer.default_local_dir,
        }
        if config.sft.enable:
            facts |= {"algorithm": "supervised fine-tuning", "rollout": None}
        lines = ["verl_lite", *(f"  {name:<16}{fact}" for name, fact in facts.items() if fact)]
        if self.context.chosen:
            lines.append("Chosen from the GPU's memory; set a key to choose it yourself")
            lines += [f"  {key}={as_text(value)}" for key, value in self.context.chosen.items()]
        return "\n".join([*lines, describe_plan(config, len(inputs.train))])

    def _describe_sources(self) -> dict[str, str]:
        inputs = self.context.inputs
        lines = []
        for name, source in inputs.sources.items():
            facts = describe_agent(source.agent) | {"scorer": source.scorer}
            if not name:
                return facts
            weight = as_text(self.context.config.data.sources[name].weight)
            lines.append(f"{name}: weight {weight}, {len(inputs.train.rows_of[name]):,} training prompts")
            lines += [f"  {kind}: {fact}" for kind, fact in facts.items()]
        return {"sources": f"\n{'':18}".join(lines)}


def run_preflight(config: Config, reward_functions: tuple[Function, ...] = (), load: Load = load_inputs) -> Preflight:
    """Raises a `RefusedError` that says what to change."""
    remember_secrets(config)
    engine_is_given = config.actor_rollout_ref.rollout.name != "auto"
    config = settle_reward_functions(config, reward_functions)
    config = settle_paths(config)
    config = settle_hardware(config)
    config = settle_plugins(config)
    config = settle_reward_model(config)
    config = with_stored_settings(config, engine_is_given)

    check_rules(config)
    check_folders(config)
    check_shared_memory(config)

    try:
        inputs = load(config, reward_functions)
    except PicturesAreOff:  # Only the rows tell whether the run has pictures. The first one starts the loading again.
        config = config.with_values({"data.use_images": True})
        inputs = load(config, reward_functions)
    config = settle_engine(config, inputs.actor, engine_is_given)
    check_dump_folders(config)
    check_best_metric(config, inputs.val.labels)
    for notice in likely_mistakes(config):
        log.warning(notice)
    return _fit_to_memory(config, inputs)


def _fit_to_memory(config: Config, inputs: Inputs) -> Preflight:
    chosen: Choices = {}
    capacity = device_bytes(config)
    if config.trainer.device == "cuda" and capacity:
        check_memory(config, inputs, Hardware(capacity, host_bytes()))
        chosen_before = saved_state(config.trainer).get("chosen", {})
        chosen = choose_for_memory(config, inputs, capacity, chosen_before)
        config = config.with_values(chosen)
    elif config.trainer.device == "cuda":
        log.info("The driver sees no GPU, so the settings that are chosen from its memory keep their defaults.")
    estimate = Estimate(config, inputs, capacity or 0)
    if config.trainer.device == "cpu":
        check_memory_on_cpu(estimate)
    return Preflight(RunContext(config, inputs, chosen), estimate.peak / GIB)
