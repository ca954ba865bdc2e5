"""Tools that keep state for an episode, environments with a prompt and tools of their own, and MCP servers."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.agents.chat import DONE, END, call, results
from tests.agents.scripted import config_with
from verl_lite import ConfigError
from verl_lite.episodes.episode import Score
from verl_lite.errors import ToolError
from verl_lite.preflight.agent import read_catalog
from verl_lite.trainer.metrics import episode_metrics

STATEFUL = str(Path(__file__).with_name("stateful_code.py"))
SERVER = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
STDIO = {"command": SERVER[0], "args": SERVER[1:], "env": {"SUMS_API_KEY": "${SUMS_KEY}"}}


def test_a_stateful_tool_starts_and_ends_with_each_episode(play, tmp_path):
    def script(name):
        return [call("note", text=name) + END, call("note", text="again") + END, DONE], {"log": str(tmp_path / name)}

    played = play(tools=False, function_tool_path=STATEFUL, own_catalog=True)
    assert list(played.setup.catalog.schemas) == ["note"]
    assert list(played.setup.catalog.schemas["note"]["function"]["parameters"]["properties"]) == ["text"]
    episodes = played.run_all([script("a"), script("b")])
    assert [results(episode)[-1] for episode in episodes] == ['["a", "again"]', '["b", "again"]']
    assert [(tmp_path / name).read_text() for name in "ab"] == ["closed", "closed"]
    assert episodes[0].interaction.reward is None


def test_an_environment_brings_its_prompt_its_tools_and_its_metrics(play):
    played = play(tools=False, environment={"path": STATEFUL, "name": "Corridor"}, own_catalog=True)
    turns = [call("walk", steps=1) + END, call("walk", steps="2") + END, DONE]
    walked, other = played.run_all([(turns, {"reward_model": {"ground_truth": 3}}), ([DONE], {"environment": "Room"})])
    prompt = played.tokenizer.decode(walked.prompt.ids)
    assert "Walk." in prompt and "Go to 3." in prompt and '"name": "walk"' in prompt and "What is it?" not in prompt
    assert "walk" not in played.tokenizer.decode(other.prompt.ids)
    assert results(walked) == ["1", "3"] and walked.interaction.reward == 1
    walked.score = Score(1, 1, {})
    metrics = episode_metrics([walked], played.config)
    assert {name: value for name, value in metrics.items() if "environment/" in name} == {"environment/distance": 3}


def servers_file(folder, server):
    (folder / "servers.json").write_text(json.dumps({"mcpServers": {"sums": server}}))
    return str(folder / "servers.json")


def verls_file(folder, class_name="verl.tools.mcp_base_tool.MCPBaseTool", selected=("add",)):
    section = {"mcp_servers_config_path": "servers.json", "tool_selected_list": list(selected)}
    entry = {"class_name": class_name, "config": {"type": "mcp", "rate_limit": 120, "timeout": 120}, "mcp": section}
    (folder / "tools.yaml").write_text(json.dumps({"tools": [entry]}))
    return str(folder / "tools.yaml")


def test_an_mcp_server_that_the_run_starts(play, tmp_path, monkeypatch):
    monkeypatch.setenv("SUMS_KEY", "k3y-0f-the-sums-server")
    played = play(tools=False, mcp_config_path=servers_file(tmp_path, STDIO), own_catalog=True, num_workers=1)
    good, bad = results(played.run(call("add", a=2, b=3) + END, call("add", a="two") + END, DONE))
    assert good == "5 ***" and bad.startswith("Error:")
    played.run_all([([call("add", a="two") + END, DONE], {})] * 20)
    played.agent.health.check()
    played.run_all([([call("search", words="a") + END, DONE], {})] * 20)
    with pytest.raises(ToolError, match="search failed in 20 of its last 20 calls"):
        played.agent.health.check()
    with pytest.raises(ToolError, match="the MCP server sums was lost"):
        played.run(call("crash") + END, DONE)


def test_an_mcp_server_over_http_in_verls_form(play, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        servers_file(tmp_path, {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"})
        with subprocess.Popen([*SERVER, str(listener.fileno())], pass_fds=[listener.fileno()]) as server:
            try:
                played = play(tools=False, tool_config_path=verls_file(tmp_path), own_catalog=True, num_workers=1)
                assert played.setup.catalog.calls_per_second == {"add": 120}
                assert list(played.setup.catalog.schemas) == ["add"]
                assert results(played.run(call("add", a=2, b=3) + END, DONE)) == ["5"]
            finally:
                server.kill()


@pytest.mark.parametrize(
    ("server", "class_name", "report"),
    [
        ({"args": []}, "verl.tools.mcp_base_tool.MCPBaseTool", "needs either a command or a url"),
        ({"command": "no-such-server"}, "verl.tools.mcp_base_tool.MCPBaseTool", "server sums does not answer"),
        (STDIO, "mine.Search", "would not run"),
    ],
)
def test_the_preflight_refuses_mcp_servers_that_cannot_work(server, class_name, report, tmp_path):
    servers_file(tmp_path, server)
    with pytest.raises(ConfigError, match=report):
        read_catalog(config_with(tool_config_path=verls_file(tmp_path, class_name)))
