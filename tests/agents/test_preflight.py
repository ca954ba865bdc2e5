import pytest

from tests.agents.chat import MULTI_TURN, USER_CODE, environment, save_secrets, verl_tool
from tests.runs import MODEL, ROLLOUT
from verl_lite import RefusedError, load_config
from verl_lite.preflight import run_preflight

MARKED = "import verl_lite\n@verl_lite.function_tool\n"
SCHEMA = "import verl_lite\n@verl_lite.function_tool(schema={'function': {'name': 'look'}})\ndef f(): pass\n"


@pytest.fixture
def check(tiny, chat, tmp_path):
    return lambda *more: run_preflight(load_config(tiny.overrides(tmp_path / "run", *chat, *more)))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([f"{MULTI_TURN}.enable=true"], "nothing would answer the model"),
        ([f"{MULTI_TURN}.environment.name=Riddle"], "name the file that defines Riddle"),
        ([f"{ROLLOUT}.agent.agent_loop_config_path=loops.yaml"], "or as an environment"),
        ([f"{ROLLOUT}.agent.default_agent_loop=mine"], "or as an environment"),
        ([f"{MULTI_TURN}.function_tool_path=absent.py"], "no such file. Check .*function_tool_path"),
        ([f"{MULTI_TURN}.tool_config_path=absent.yaml"], "no file .*absent.yaml"),
        (environment("Ridle"), "no class Ridle with a step method. It has: .*Riddle"),
        (environment("null"), "No row has an environment"),
        (environment("WantsMore"), "reset gets any of .* 'prompt_text'"),
        (environment("Chatty", colour=1), "environment.kwargs.*'colour'"),
        ([f"{MULTI_TURN}={{function_tool_path: {USER_CODE}, format: kimi}}"], "format=kimi is none of hermes"),
        ([f"{ROLLOUT}.stop=['']"], "stop"),
    ],
)
def test_settings_that_are_refused(settings, expected, check):
    with pytest.raises(RefusedError, match=expected):
        check(*settings)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def f(): pass", "no function that is marked"),
        ("import absent", "No module named 'absent'"),
        ("from verl.tools.mcp_base_tool import MCPBaseTool", "verl is not installed.*base_tool"),
        (MARKED + "def f(a: int): pass", "needs a docstring"),
        (MARKED + "def f(a): 'Does.'", "missing a type hint"),
        (MARKED + "def f(): 'Does.'; yield 'a'", "yields its results"),
        (SCHEMA.replace("'name'", "'parameter': {}, 'name'"), r"function.parameter \(did you mean parameters"),
        (SCHEMA + SCHEMA.replace("def f", "def g"), "two tools are named look"),
    ],
)
def test_tool_files_that_are_refused(source, expected, check, tmp_path):
    (tmp_path / "tools.py").write_text(source)
    with pytest.raises(RefusedError, match=expected):
        check(f"{MULTI_TURN}.function_tool_path={tmp_path}/tools.py")


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"environment": ["Riddle", "Maze"]}, "row 2 names the environment 'Maze'"),
        ({"agent_name": ["mine"]}, "agent loop"),
    ],
)
def test_rows_that_are_refused(columns, expected, check, tmp_path):
    with pytest.raises(RefusedError, match=expected):
        check(*environment("Riddle"), f"data.train_files={save_secrets(tmp_path / 'rows.jsonl', **columns)}")


def test_tools_kwargs_that_cannot_be_read_are_blamed_on_their_row(check, tmp_path):
    rows = save_secrets(tmp_path / "rows.jsonl", extra_info=[{"tools_kwargs": "{}"}, {"tools_kwargs": "{look"}])
    with pytest.raises(RefusedError, match=r"row 2: 'extra_info\.tools_kwargs' is not valid JSON"):
        check(*verl_tool(tmp_path), f"data.train_files={rows}")


def test_the_tools_count_toward_the_prompts_length_and_verls_keys_are_taken(check, tmp_path):
    (path := tmp_path / "tools.py").write_text(SCHEMA)
    settings = [f"{MULTI_TURN}={{enable: true, function_tool_path: {path}}}", f"data.function_tool_path={path}"]
    with pytest.raises(RefusedError, match=r"nothing says how the model writes one.\nSet .*format"):
        check(*settings)
    settings += [
        f"{MULTI_TURN}.format=hermes",
        f"{ROLLOUT}.agent.default_agent_loop=tool_agent",
        f"{MULTI_TURN}.tokenization_sanity_check_mode=disable",
    ]
    assert len(check(*settings).context.inputs.train[0].ids) == 1 + len(check().context.inputs.train[0].ids)
    with pytest.raises(RefusedError, match=r"cannot be used with tools: .*(their results|the role 'tool')"):
        template = '{{ tools }} {% for m in messages if m.role != "tool" %}{{ m.content }} {% endfor %}'
        check(*settings, f"{MODEL}.custom_chat_template='{template}'")
