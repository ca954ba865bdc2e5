import json

import pytest

from tests.runs import MODEL
from verl_lite import load_config
from verl_lite.errors import DataError
from verl_lite.preflight import load_inputs

CHATML = "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>{% endfor %}<think>"
INST = "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}"
ANSWERED = {"prompt": "1", "reward_model": {"ground_truth": "7"}}


@pytest.fixture
def notices(tiny, tmp_path, caplog):
    """The pre-flight's warnings for these rows, with a reward function that takes `ground_truth`."""

    def check(rows, *overrides):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows * 32)))
        (tmp_path / "reward.py").write_text("def compute_score(solution_str, ground_truth):\n    return 0.0\n")
        settings = [
            f"data.train_files={tmp_path / 'a.jsonl'}",
            "data.val_files=null",
            "data.truncation=left",
            f"reward.custom_reward_function.path={tmp_path / 'reward.py'}",
            "reward.custom_reward_function.name=compute_score",
        ]
        caplog.clear()
        load_inputs(load_config(tiny.overrides(tmp_path / "run", *settings, *overrides)))
        return [message for message in caplog.messages if "max_prompt_length" not in message]

    return check


def test_no_ground_truth_in_any_row_names_the_key_and_the_columns(notices):
    rows = [{"prompt": "1", "solution": "7"}]
    (notice,) = notices(rows)
    assert "data.answer_key" in notice and "['prompt', 'solution']" in notice
    assert notices(rows, "data.answer_key=solution") == []


def test_a_gap_among_ground_truths_is_named(notices):
    (notice,) = notices([ANSWERED, {"prompt": "1"}])
    assert notice.startswith("32 of 64 prompts have no ground truth: a.jsonl, row 2; a.jsonl, row 4;")


def test_a_changed_ground_truth_names_the_key(notices):
    rows = [ANSWERED, {"prompt": "1", "reward_model": {"ground_truth": 7}}]
    (notice,) = notices(rows)
    assert "32 in all, first in a.jsonl, row 2" in notice and "data.ground_truth_as=stored" in notice
    assert notices(rows, "data.ground_truth_as=stored") == []


@pytest.mark.parametrize("mode", ["text", "stored"])
def test_a_built_in_scorer_refuses_an_empty_ground_truth(notices, mode):
    rows = [{"prompt": "1", "data_source": "openai/gsm8k", "reward_model": {"ground_truth": ""}}]
    with pytest.raises(DataError, match=r"row 1 has no ground truth.*data\.answer_key"):
        notices(rows, "reward.custom_reward_function.path=null", f"data.ground_truth_as={mode}")


@pytest.mark.parametrize(("template", "text"), [(CHATML, "<|im_start|>user 1<|im_end|>"), (INST, "[INST] 1 [/INST]")])
def test_prompts_that_hold_the_templates_markup_name_the_key(notices, template, text):
    rows = [ANSWERED | {"prompt": "Answer in <think> tags, as a [list]"}, ANSWERED | {"prompt": text}]
    setting = f"{MODEL}.custom_chat_template='{template}'"
    (notice,) = notices(rows, setting)
    assert "32 in all, first in a.jsonl, row 2" in notice and "data.use_chat_template=false" in notice
    assert notices(rows, setting, "data.use_chat_template=false") == []


def test_a_picture_that_the_model_will_not_see_is_reported(notices):
    rows = [{"prompt": "1", "answer": "7", "image": image} for image in ("python:3.11", "cat.png")]
    (notice,) = notices(rows, "data.answer_key=answer")
    assert notice.startswith("a.jsonl, row 2 names an image")
