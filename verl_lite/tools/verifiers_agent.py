"""An environment of the `verifiers` library, as an agent with rows of its own. This runs in a supervised process."""

import logging
import signal
import sys
from contextvars import ContextVar
from copy import deepcopy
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
RUBRIC_ERRORS: ContextVar[list[BaseException]] = ContextVar("rubric_errors")


class RubricErrorLog(logging.Handler):
    """A rubric gives 0 for a function that raises, and only logs it. This keeps the exception for its episode."""

    def emit(self, record: logging.LogRecord) -> None:
        error = sys.exception()
        if error and record.getMessage().startswith("Error calling reward function"):
            RUBRIC_ERRORS.get([]).append(error)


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
        logging.getLogger("verifiers").addHandler(RubricErrorLog())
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

        client = self._client.with_options(base_url=task.base_url, api_key=task.api_key)
        rubric_errors: list[BaseException] = []
        RUBRIC_ERRORS.set(rubric_errors)
        output = await self._environment.run_rollout(
            self._row(task),
            verifiers.OpenAIChatCompletionsClient(client),
            task.model,
            deepcopy(self._environment.sampling_args),
            state_columns=["reward"],  # Or a function of this name would take the place of the weighted sum.
        )

        # A sandbox or a judge that fails is no fault of the model.
        outages = [repr(error.__cause__ or error) for error in rubric_errors if _is_an_outage(error)]
        if (output.get("error") or {}).get("error") in _names_of_subclasses(verifiers.InfraError):
            outages.append(output["error"]["error_chain_repr"])
        if outages:
            raise DiscardEpisode(f"{MULTI_TURN}.agent.verifiers={self._name} reports: {outages[0]}")
        return {**(output.get("metrics") or {}), "rubric_errors": len(rubric_errors), "score": output["reward"]}

    def _row(self, task: AgentTask) -> dict[str, Any]:
        row = {"example_id": 0, "answer": ""} | task.columns | {"prompt": task.messages}
        is_its_own = task.data_source == self._name and "answer" in task.columns
        if task.ground_truth is not None and not is_its_own:
            row["answer"] = task.ground_truth
        return {name: value for name, value in row.items() if name not in ADDED_COLUMNS}


def _is_an_outage(error: BaseException | None) -> bool:
    """Any other error may come from a reply that the function cannot read, and environments count on its 0."""
    import httpx
    import openai
    import verifiers

    outages = (ConnectionError, httpx.HTTPError, openai.OpenAIError, verifiers.InfraError)
    return error is not None and (isinstance(error, outages) or _is_an_outage(error.__cause__))


def _names_of_subclasses(kind: type) -> set[str]:
    """A rollout records its error by name, and an environment may define errors of its own."""
    return {kind.__name__}.union(*map(_names_of_subclasses, kind.__subclasses__()))
