"""What tools and environments may return, and what the model then reads."""

import json

import pytest

from tests.agents.chat import DONE, END, SMALL_CODE, call, results, small_environment
from verl_lite import ToolError

KEY = "Zq7-very-private-41"


def giving(source):
    return (call("give", source=source) + END, DONE), {}


def context_of(game, episode):
    return game.tokenizer.decode([*episode.prompt.ids, *episode.tokens[~episode.loss_mask]])


def test_results_and_errors_reach_the_model_whole(play):
    game = play(function_tool_path=SMALL_CODE)
    result, error = game.run_all([giving("'x' * 3000"), giving("{}['y' * 3000]")])
    assert results(result) == ["x" * 3000] and "y" * 3000 in results(error)[0]


def test_a_result_that_cannot_fit_ends_its_episode_without_being_tokenized(play, monkeypatch):
    game = play(function_tool_path=SMALL_CODE, length=200_000, max_tool_response_length=10**7)
    tokenize = type(game.tokenizer).__call__
    sizes = []

    def counted(self, text, **options):
        sizes.append(len("".join(text)))
        return tokenize(self, text, **options)

    monkeypatch.setattr(type(game.tokenizer), "__call__", counted)
    episodes = game.run_all([giving("'word ' * 1_000_000"), giving("'word ' * 300_000")])
    assert [(one.finish_reason, results(one)) for one in episodes] == [("length", [])] * 2
    assert sum(sizes) < 400_000
    assert [one.interaction.ended_by for one in episodes] == ["overflow"] * 2


def test_rewards_of_any_kind_of_number_are_not_shown(play):
    expected = {
        "('right', 1)": ("right", 1),
        "('ok', np.float32(0.5))": ("ok", 0.5),
        "('ok', np.array([2]))": ("ok", 2),
        "(['a'], True, {'hits': 3})": ('["a"]', 1),
        "['Paris', 75]": ('["Paris", 75]', 0),
        "(48, 2)": ("[48, 2]", 0),
    }
    episodes = play(function_tool_path=SMALL_CODE).run_all(list(map(giving, expected)))
    assert [(*results(one), *one.interaction.tool_rewards) for one in episodes] == list(expected.values())
    assert episodes[3].interaction.tool_metrics == [("give/hits", 3)]


def test_results_become_text_and_never_a_repr(play):
    expected = {
        "'é'.encode()": "é",
        "{'out': b'ok', 'seen': {2, 1}}": '{"out": "ok", "seen": [1, 2]}',
        "Point(1)": '{"x": 1}',
        "np.zeros(1001, int)": json.dumps([0] * 1001),
        "np.float32(0.1)": "0.1",
    }
    episodes = play(function_tool_path=SMALL_CODE).run_all(list(map(giving, expected)))
    assert [results(one)[0] for one in episodes] == list(expected.values())


def test_what_a_tool_may_not_return_fails_the_run(play):
    game = play(function_tool_path=SMALL_CODE)
    causes = {
        "('ok', float('nan'))": "the reward nan, which is not a finite number",
        "(x for x in 'ab')": "returned a generator",
        "[object()]": "object, which has no text",
        "('Bob', 30, 'Paris')": "return a list",
    }
    for source, cause in causes.items():
        with pytest.raises(ToolError, match=f"(?s)The tool give.*{cause}"):
            game.run_all([giving(source)])


def test_a_step_in_the_wrong_order_is_refused(play):
    game = play(tools=False, environment=small_environment("Evaluates"))
    for source in ("'x', False, 0.5", "'x', False, 1", "'x', 0.5, 'False'", "1.0, None, True"):
        with pytest.raises(ToolError, match=r"\(observation, reward, done\), in that order"):
            game.run(DONE, DONE, steps=[source])
    steps = ["'x', 0.5, 0", "'x', True, False", "'x', np.float32(1), np.True_"]
    assert game.run(DONE, DONE, DONE, steps=steps).interaction.turn_scores == [0.5, 1, 1]
    steps = ["'x', False, None", "'x', 0.5, []", "None, 1.0, ['42']"]
    assert game.run(DONE, DONE, DONE, steps=steps).interaction.turn_scores == [0, 0.5, 1]


def test_no_text_for_the_model_holds_a_secret(play, monkeypatch, warnings):
    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    secret = "os.environ['SEARCH_API_KEY']"
    path = SMALL_CODE.replace("/small", "/./small")  # Its catalog is read anew, now that the variable is set.
    game = play(function_tool_path=path, environment=small_environment("Evaluates"), max_tool_response_length=40)
    sources = [secret, f"{{'key': [{secret}]}}", f"{{}}[{secret}]", f"'x' * 10 + {secret} + 'x' * 40"]
    turns = [call("give", source=source) + END for source in sources]
    episode = game.run(*turns, DONE, DONE, first=secret, steps=[f"{secret}, 0, False", "None, 0, True"])
    context = context_of(game, episode)
    assert KEY[:8] not in context + warnings.text and context.count("***") == 7
    assert "stood in a result of give" in warnings.text


def test_a_key_that_no_config_names_is_masked_in_an_exception_and_nowhere_else(play, warnings):
    game = play(function_tool_path=SMALL_CODE)
    for name in ("api_key", "appid"):
        (result,) = results(game.run(call("fetch", query=f"{name}=0a1b2c3d4e5f6a7b8c9d0e1f") + END, DONE))
        assert f"/v1?q=rain&{name}=*** (Caused by" in result
    assert "0a1b2c" not in warnings.text
    page = "Log in with postgres://user:password@host, or Bearer YOUR_TOKEN."
    assert results(game.run_all([giving(repr(page))])[0]) == [page]


@pytest.mark.parametrize(
    ("family", "turn"),
    [
        ("qwen3", "<think>\nTry 50.\n</think>\n\n75"),
        ("qwen3_5_think", "Try 50.\n</think>\n\n75"),
        ("mistral_medium_3_5", "[THINK]Try 50.[/THINK]75"),
        ("gemma4_v5", "<|channel>thought\nTry 50.\n<channel|>75"),
        ("gptoss", "<|channel|>analysis<|message|>Try 50.<|end|><|start|>assistant<|channel|>final<|message|>75"),
    ],
)
def test_step_gets_the_reply_without_the_reasoning(family, turn, play):
    game = play(family, tools=False, environment=small_environment("Repeats"), max_assistant_turns=2)
    assert game.run(turn, turn).messages[2]["content"] == "(75)"
    assert game.run(turn.partition(".")[0], turn).messages[2]["content"] == "()"
    assert game.run(turn, turn, environment="Listens").messages[2]["content"] == "(Try 50./75)"
