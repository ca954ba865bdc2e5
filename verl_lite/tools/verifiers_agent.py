"""An environment of the `verifiers` library, as an agent with rows of its own. This runs in a supervised process."""

import signal
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from verl_lite.config.multi_turn import MULTI_TURN, AgentConfig
from verl_lite.reward.results import plain
from verl_lite.supervisor.calls import UnusableProgramError
from verl_lite.tools.calls import AgentTask
from verl_lite.tools.discard import DiscardEpisode

INSTALL = 'Run pip install "verifiers>=0.3,<0.4".'
# These are what a row gets from us, and the environment's own columns are all the others.
ADDED_COLUMNS = ("data_source", "reward_model")


class VerifiersAgent:
    required_columns: tuple[str, ...] = ()

    def __init__(self, config: AgentConfig) -> None:
        if find_spec("verifiers") is None:
            raise UnusableProgramError(f"verifiers is not installed. {INSTALL}")
        import openai
        import verifiers

        if not hasattr(verifiers, "load_environment"):
            raise UnusableProgramError(f"verifiers {version('verifiers')} has no load_environment. {INSTALL}")
        self._name = str(config.verifiers)
        # An environment exits on these signals. Slurm sends them to every process, and the driver decides.
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        self._environment = verifiers.load_environment(self._name, **config.kwargs)
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if self._environment.requires_group_rollouts:
            raise UnusableProgramError("its rubric scores a group of rollouts together, which is not supported.")
        # Building a client takes tens of milliseconds, so the episodes share this one's connections.
        self._client = openai.AsyncOpenAI(timeout=None)

    def rows(self, split: str) -> list[dict[str, Any]]:
        """The environment's `train` or `eval` data set."""
        environment = self._environment
        table = environment.build_dataset() if split == "train" else environment.build_eval_dataset()
        if table is None:
            return []
        return [
            row | {"data_source": self._name, "reward_model": {"ground_truth": row.get("answer")}}
            for row in map(plain, table)
        ]

    async def __call__(self, task: AgentTask) -> Any:
        import verifiers

        row = {"example_id": 0, "answer": task.ground_truth or ""} | task.columns | {"prompt": task.messages}
        row = {name: value for name, value in row.items() if name not in ADDED_COLUMNS}
        client = self._client.with_options(base_url=task.base_url, api_key=task.api_key)
        environment = self._environment
        output = await environment.run_rollout(row, verifiers.OpenAIChatCompletionsClient(client), task.model, {})
        if "InfraError" in _kinds_of(output.get("error")):  # A sandbox that fails is no fault of the model.
            raise DiscardEpisode(f"{MULTI_TURN}.agent.verifiers={self._name} reports: {output['error']}")
        return {**(output.get("metrics") or {}), "score": output["reward"]}


def _kinds_of(error: dict[str, Any] | None) -> list[str]:
    """The classes of the error that a rollout has recorded, by name."""
    import verifiers

    kind = getattr(verifiers, str((error or {}).get("error")), None)
    return [base.__name__ for base in kind.__mro__] if isinstance(kind, type) else []
