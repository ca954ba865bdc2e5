import numpy as np
import pytest

from verl_lite.errors import DataError

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Hi"}
TEXTS = [
    "Hi",
    "[1, 2, 3]",
    '{"role": "admin"} is what?',
    '[{"a": 1}]',
    '[{"role": "user", "content": "Hi"}] is a chat. Is it valid?',
    '[{"role": ...}], what\'s this format?',
    '[{"role": "user"}] or [{"role": "tool"}]',
    f"[{USER}]\n### Answer:\n",
]
LAST_IS_ONE_TOO_LONG = [{"prompt": "abcd"}] * 600 + [{"prompt": "abcde"}]


def test_a_verl_row_gets_the_template_and_one_bos(load, chat_tokenizer):
    row = {"prompt": [SYSTEM, USER], "data_source": "chat", "reward_model": {"ground_truth": ["a", 1]}}
    prompts = load([{**row, "ability": "talk", "extra_info": {"index": 4}}])
    prompt = prompts[np.int64(0)]
    assert chat_tokenizer.decode(prompt.ids) == "<s>[system]Be brief.[user]Hi[assistant]"
    assert prompt.ids.dtype == np.int32
    assert (prompt.messages, prompt.ground_truth, prompt.extra_info) == ([SYSTEM, USER], ["a", 1], {"index": 4})
    assert (prompt.origin, prompts.data_sources) == ("train.jsonl, row 1", {"chat"})


@pytest.mark.parametrize("text", TEXTS)
def test_a_plain_string_is_one_user_turn(load, chat_tokenizer, text):
    prompt = load([{"prompt": text}])[0]
    assert chat_tokenizer.decode(prompt.ids) == f"<s>[user]{text}[assistant]"
    assert (prompt.ground_truth, prompt.data_source) == (None, "default")


@pytest.mark.parametrize("text", ["Hi", "<s>Hi"])
def test_with_no_template_a_string_is_raw_text_with_one_bos_and_no_eos(load, base_tokenizer, text):
    assert base_tokenizer.decode(load([{"prompt": text}], tokenizer=base_tokenizer)[0].ids) == "<s>Hi"


@pytest.mark.parametrize(("prompt", "use_chat_template"), [([USER], None), ("Hi", True)])
def test_a_missing_template_is_refused_with_both_fixes(load, base_tokenizer, prompt, use_chat_template):
    with pytest.raises(DataError, match=r"row 1.*model\.custom_chat_template.*data\.use_chat_template=false"):
        load([{"prompt": prompt}], tokenizer=base_tokenizer, use_chat_template=use_chat_template)


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"use_chat_template": False}, "<s>Be brief.\nHi"),
        ({"apply_chat_template_kwargs": {"suffix": "!"}}, "<s>[system]Be brief.[user]Hi[assistant]!"),
        ({"apply_chat_template_kwargs": {"add_generation_prompt": False}}, "<s>[system]Be brief.[user]Hi"),
    ],
)
def test_template_keys(load, chat_tokenizer, keys, text):
    assert chat_tokenizer.decode(load([{"prompt": [SYSTEM, USER]}], **keys)[0].ids) == text


@pytest.mark.parametrize(
    "prompt",
    [
        [{**SYSTEM, "name": None}, {"role": "User", "content": [{"type": "text", "text": "Hi"}]}],
        f"[{SYSTEM}\n {USER}]",
    ],
)
def test_other_spellings_of_messages(load, prompt):
    assert load([{"prompt": prompt, "images": []}])[0].messages == [SYSTEM, USER]


def test_a_flat_tables_other_columns_are_extra_info(load):
    keys = {"prompt_key": "q", "answer_key": "a", "reward_fn_key": "task"}
    prompt = load('q, a, task, level\n"1, 2", 007, count, 3\n', "flat.csv", **keys)[0]
    assert (prompt.messages[0]["content"], prompt.ground_truth, prompt.data_source) == ("1, 2", "007", "count")
    assert prompt.extra_info == {"level": "3"}
    with pytest.raises(DataError, match=r"no column 'a', only \['q', 'b'\]. Set data.answer_key"):
        load("q,b\nx,1\n", "flat.csv", **keys)


@pytest.mark.parametrize(
    ("mode", "expected"), [("text", ["0", "7", "7", None, None, False]), ("stored", [0, 7.0, "7", "", None, False])]
)
def test_ground_truths_are_text_or_as_stored(load, mode, expected):
    stored = [0, 7.0, "7", "", float("nan"), False]
    flat = load([{"prompt": "a", "answer": value} for value in stored], answer_key="answer", ground_truth_as=mode)
    nested = load([{"prompt": "a", "reward_model": {"ground_truth": value}} for value in stored], ground_truth_as=mode)
    for prompts in (flat, nested):
        assert repr([prompt.ground_truth for prompt in prompts]) == repr(expected)


def test_a_text_column_named_image_is_text(load):
    assert load("prompt,image\nFix the build,python:3.11\n", "a.csv")[0].extra_info == {"image": "python:3.11"}
    assert load("image\nA red barn\n", "a.csv", prompt_key="image")[0].messages[0]["content"] == "A red barn"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        *[({"prompt": empty}, "the prompt is empty") for empty in (None, " ", [], [{"role": "user", "content": ""}])],
        ({"prompt": [SYSTEM, {"role": "user", "content": None}]}, "the prompt is empty"),
        ({"question": "a"}, "no column 'prompt'.*data.prompt_key"),
        ({"prompt": "a", "images": ["cat.png"]}, "its prompt has 0 <image>"),
        ({"prompt": [{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}]}, "only text and pictures"),
        ({"prompt": [{"from": "human", "value": "a"}]}, "needs a role and content"),
        ({"prompt": [{"content": "a"}]}, "has no role"),
        ({"prompt": [{"role": "human", "content": "Hello"}]}, "drops the role 'human'"),
        ({"prompt": '[{"role": "user", "content": "cut'}, "not valid JSON"),
        ({"prompt": '[{"role": "user", "content": "x = [{}] and cut'}, "not valid JSON"),
        ({"prompt": "<audio>What is this?", "audio": "cat.wav"}, "only text and pictures"),
        ({"prompt": "a\ud83d"}, "half of a character"),
        ({"prompt": "a" * 2_000_001}, "the limit is 2,000,000"),
        ({"prompt": "a", "reward_model": 7}, "must be an object"),
        ({"prompt": "a", "data_source": ["a"]}, "must be a name"),
    ],
)
def test_a_bad_row_is_refused_by_number(load, row, cause):
    with pytest.raises(DataError, match=f"train.jsonl, row 2: .*{cause}"):
        load([{"prompt": "fine"}, row])


def test_a_template_that_raises_is_a_refusal(load):
    with pytest.raises(DataError, match=r"row 1: the chat template failed.*no system"):
        load([{"prompt": "a"}], apply_chat_template_kwargs={"chat_template": "{{ raise_exception('no system') }}"})


def test_a_last_row_one_token_too_long_is_refused(load):
    with pytest.raises(DataError, match=r"row 601 has 6\.\nSet data.max_prompt_length=6 "):
        load(LAST_IS_ONE_TOO_LONG, max_prompt_length=5, use_chat_template=False)


def test_filtering_gives_one_notice_and_wins_over_truncation(load, caplog):
    keys = {"use_chat_template": False, "filter_overlong_prompts": True, "truncation": "left"}
    assert len(load(LAST_IS_ONE_TOO_LONG, max_prompt_length=5, **keys)) == 600
    (notice,) = caplog.messages
    assert "row 601 has 6. Dropped; 600 remain" in notice
    with pytest.raises(DataError, match=r"and 591 more\.\nFiltering leaves no prompts"):
        load(LAST_IS_ONE_TOO_LONG, max_prompt_length=4, **keys)


@pytest.mark.parametrize(("truncation", "text"), [("left", "cdefg"), ("right", "<s>abcd"), ("middle", "<s>aefg")])
def test_truncation(load, base_tokenizer, truncation, text):
    prompts = load([{"prompt": "abcdefg"}], tokenizer=base_tokenizer, max_prompt_length=5, truncation=truncation)
    assert base_tokenizer.decode(prompts[0].ids) == text


def test_max_samples_is_a_seeded_draw_or_the_first_rows(load):
    def chosen(**keys):
        return [int(prompt.messages[0]["content"]) for prompt in load([{"prompt": i} for i in range(50)], **keys)]

    assert chosen(max_samples=5, shuffle=False) == [0, 1, 2, 3, 4]
    assert chosen(max_samples=5, seed=1) == chosen(max_samples=5, seed=1) != chosen(max_samples=5, seed=2)
    assert len(set(chosen(max_samples=5))) == 5
    assert chosen(max_samples=99) == list(range(50))


def test_the_fingerprint_follows_tokens_sources_truths_and_order(load):
    def fingerprint(*rows):
        return load(list(rows), answer_key="answer").fingerprint

    first, second = {"prompt": "a", "answer": {"x": 1, "y": 2}}, {"prompt": "b", "answer": "2"}
    changes = [{}, {"prompt": "c"}, {"answer": "3"}, {"data_source": "other"}]
    assert len({fingerprint(second, first), *(fingerprint(first | change, second) for change in changes)}) == 5
    assert fingerprint(first) == fingerprint(first | {"answer": {"y": 2, "x": 1, "z": None}, "note": "new"})


def test_the_fingerprint_is_the_one_that_earlier_checkpoints_store(load):
    rows = [{"prompt": "Hi", "answer": "1"}, {"prompt": "Caf\u00e9?", "answer": {"b": [2], "a": None}}] * 300
    assert (
        load(rows, answer_key="answer").fingerprint
        == "dc2c38ff3d48ad8272de93cc6bf0816c250bb14c6a79abbc7ff4219abab45be8"
    )


def test_a_row_without_tokens_is_reported_before_a_bad_row_of_a_later_batch(load):
    template = {"chat_template": "{{ messages[0].content if messages[0].content != 'lost' }}"}
    rows = [{"prompt": "lost"}, *[{"prompt": "Hi"}] * 600, {"prompt": " "}]
    with pytest.raises(DataError, match="row 1: the prompt has no tokens"):
        load(rows, apply_chat_template_kwargs=template)
