"""The user's agent: a function or a command that talks to the endpoint. This runs in a supervised process."""

import asyncio
import contextlib
import inspect
import json
import os
import shlex
import shutil
import signal
import tempfile
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from verl_lite.config.multi_turn import MULTI_TURN, AgentConfig
from verl_lite.data.columns import find_column
from verl_lite.data.records import preview
from verl_lite.reward.results import plain, read_result
from verl_lite.supervisor.calls import UnusableProgramError
from verl_lite.supervisor.imports import absolute_source, import_source
from verl_lite.supervisor.worker import call_without_blocking
from verl_lite.tools.calls import AgentOutcome, AgentTask
from verl_lite.tools.returns import BadReturnError, is_number

OFFERED = ("base_url", "api_key", "model", "messages", "prompt", "data_source", "ground_truth", "extra_info")
PROVIDERS = (
    *("OPENAI", "AZURE_OPENAI", "ANTHROPIC", "GEMINI", "GOOGLE", "OPENROUTER", "MISTRAL", "DEEPSEEK", "GROQ"),
    *("TOGETHER", "FIREWORKS", "XAI", "COHERE", "PRIME"),
)
PROVIDER_KEYS = (*(f"{provider}_API_KEY" for provider in PROVIDERS), "ANTHROPIC_AUTH_TOKEN")
NO_EPISODES_KEY = "pass-the-agents-api_key"
LONGEST_OUTPUT_BYTES = 1 << 20
SHOWN_ERROR_BYTES = 4000


class UsersAgent(Protocol):
    """`required_columns` are those of the rows without which it cannot be called."""

    required_columns: tuple[str, ...]

    async def __call__(self, task: AgentTask) -> Any: ...


def client_variables(base_url: str, api_key: str, model: str) -> dict[str, str]:
    """The environment from which OpenAI's and Anthropic's clients, and most frameworks, take their server."""
    return {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,
        "OPENAI_API_KEY": api_key,
        "OPENAI_MODEL": model,
        "ANTHROPIC_BASE_URL": base_url.removesuffix("/v1"),
        "ANTHROPIC_API_KEY": api_key,
        "ANTHROPIC_MODEL": model,
    }


def point_clients_at(base_url: str, model: str, kept: Mapping[str, str]) -> None:
    """A client that the agent builds without our address must cost no money. `kept` is what the config has set."""
    for name in PROVIDER_KEYS:
        os.environ.pop(name, None)
    os.environ.update(client_variables(base_url, NO_EPISODES_KEY, model) | dict(kept))
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")  # That library would send each run to OpenAI.
    # A cluster's proxy cannot reach the endpoint, and must not see its keys.
    exempt = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), urlsplit(base_url).hostname]
    os.environ["no_proxy"] = ",".join(filter(None, exempt))
    os.environ["NO_PROXY"] = os.environ["no_proxy"]


def outcome_of(returned: Any) -> AgentOutcome:
    """A number, or a dict with a `score`, is the score. Anything else is a result for the reward function."""
    has_score = isinstance(returned, Mapping) and "score" in returned
    is_a_pair = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
    if not (has_score or is_number(returned[0] if is_a_pair else returned)):
        return AgentOutcome(score=None, extras={}, result=plain(returned))
    scored = read_result(returned, is_a_part=True)
    if not isinstance(scored, tuple):
        raise BadReturnError(f"it {scored}")
    return AgentOutcome(*scored, result=None)


class FunctionAgent:
    """A parameter that is none of `OFFERED` or of `agent.kwargs` gets the row's column of its name."""

    def __init__(self, config: AgentConfig) -> None:
        key = f"{MULTI_TURN}.agent"
        module = import_source(absolute_source(str(config.path)), f"{key}.path")
        self._function: Any = getattr(module, config.name, None)
        if not callable(self._function):
            raise UnusableProgramError(f"it has no function {config.name}. Check {key}.name.")
        if inspect.isgeneratorfunction(self._function) or inspect.isasyncgenfunction(self._function):
            raise UnusableProgramError(f"{config.name} yields, but an agent must return when its episode is over.")
        self._kwargs = config.kwargs

        parameters = inspect.signature(self._function).parameters.values()
        named = {one.name: one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
        takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self._offered = [name for name in OFFERED if takes_any or name in named]
        if "api_key" not in self._offered:
            raise UnusableProgramError(
                f"{config.name} takes no api_key, and only that key tells the endpoint whose request it gets. Pass it "
                f"to the client, or run a program that reads OPENAI_API_KEY as {key}.command."
            )
        unknown = [name for name in config.kwargs if name not in named]
        if unknown and not takes_any:
            raise UnusableProgramError(f"{config.name} takes no {unknown[0]}. Check {key}.kwargs.")
        others = [one for name, one in named.items() if name not in OFFERED and name not in config.kwargs]
        self._columns = [one.name for one in others if one.default is None or one.default is one.empty]
        self.required_columns = tuple(one.name for one in others if one.default is one.empty)

    async def __call__(self, task: AgentTask) -> Any:
        arguments = {name: getattr(task, name) for name in self._offered}
        arguments |= {name: find_column(task.columns, task.extra_info, name) for name in self._columns}
        return await call_without_blocking(partial(self._function, **arguments | deepcopy(self._kwargs)))


@dataclass(frozen=True)
class _Finished:
    exit_code: int
    output: str
    errors: str
    score: str | None


class CommandAgent:
    """A program that is started for each episode, without a shell. Its standard input is the last message's text."""

    required_columns: tuple[str, ...] = ()

    def __init__(self, config: AgentConfig) -> None:
        try:
            self._command = shlex.split(config.command) if isinstance(config.command, str) else config.command or []
        except ValueError as error:
            raise UnusableProgramError(f"it cannot be split into words: {error}.") from None
        if not (self._command and shutil.which(self._command[0])):
            raise UnusableProgramError(f"there is no such program. Check {MULTI_TURN}.agent.command.")

    async def __call__(self, task: AgentTask) -> Any:
        with tempfile.TemporaryDirectory(prefix="verl_lite-agent-") as folder:
            finished = await self._run(task, Path(folder))
        if finished.exit_code:
            raise ChildProcessError(f"The command exited with code {finished.exit_code}.\n{finished.errors}")
        if finished.score is None:
            return finished.output or None
        return _read_score(finished.score)

    async def _run(self, task: AgentTask, folder: Path) -> _Finished:
        """Files take the place of pipes, which a child that outlives the command would keep open."""
        row = {name: getattr(task, name) for name in ("messages", "data_source", "ground_truth", "extra_info")}
        (folder / "row.json").write_text(json.dumps(plain(row)))
        content = task.messages[-1]["content"]
        text = content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        (folder / "input").write_text(text, encoding="utf-8")
        variables = client_variables(task.base_url, task.api_key, task.model)
        variables["VERL_LITE_ROW"] = str(folder / "row.json")
        # The output may quote the model, which must never be able to write its own score.
        variables["VERL_LITE_SCORE"] = str(folder / "score.json")
        with (
            open(folder / "input", "rb") as stdin,
            open(folder / "output", "wb") as stdout,
            open(folder / "errors", "wb") as stderr,
        ):
            process = await asyncio.create_subprocess_exec(
                *self._command, stdin=stdin, stdout=stdout, stderr=stderr, env=os.environ | variables, process_group=0
            )
        try:
            exit_code = await process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        output = _end_of(folder / "output", LONGEST_OUTPUT_BYTES)
        score = _end_of(folder / "score.json", LONGEST_OUTPUT_BYTES) if (folder / "score.json").exists() else None
        return _Finished(exit_code, output, _end_of(folder / "errors", SHOWN_ERROR_BYTES), score)


def _read_score(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        score = json.loads(text)
        if is_number(score) or (isinstance(score, dict) and "score" in score):
            return score
    raise BadReturnError(f"it wrote {preview(text)} to VERL_LITE_SCORE, and not a number or a JSON object with a score")


def _end_of(path: Path, most_bytes: int) -> str:
    with open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - most_bytes))
        return file.read().decode(errors="replace").strip()
