"""Settings and models with which a run would go on and be wrong."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.runs import ACTOR, MODEL, ROLLOUT, VARIED
from tests.tiny import WORDS, save_model
from verl_lite import ModelError, load_config
from verl_lite.cli.main import main
from verl_lite.episodes.episode import Episode, Group, Score, TokenSequence
from verl_lite.episodes.score import is_usable
from verl_lite.preflight import run_preflight

ONE_STEP = "trainer.total_training_steps=1"


def test_lora_on_a_tied_output_layer_is_refused(tiny, tmp_path):
    lora = [f"{MODEL}.path={save_model(tmp_path / 'model', tie_word_embeddings=True)}", f"{MODEL}.lora_rank=4"]
    assert run_preflight(load_config(tiny.overrides(tmp_path, *lora)))
    with pytest.raises(ModelError, match=r"lm_head shares its weight .*target_modules"):
        run_preflight(load_config(tiny.overrides(tmp_path, *lora, f"{MODEL}.target_modules=[q_proj,lm_head]")))


@pytest.mark.parametrize("keep", [False, True])
def test_the_reward_sees_special_tokens_where_asked_but_never_the_stop_token(keep, train, tiny, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(tiny.model)
    tokenizer.add_special_tokens({"additional_special_tokens": ["g"]})
    tokenizer.save_pretrained(tmp_path)
    run = train(*VARIED, ONE_STEP, f"{MODEL}.tokenizer_path={tmp_path}", f"reward.keep_special_tokens={keep}")
    hidden = {"<eos>"} if keep else {"<eos>", "<pad>", "g"}
    assert any(WORDS.index("g") in line["response_ids"] for line in run.responses())
    for line in run.responses():
        assert line["output"].split() == [WORDS[id] for id in line["response_ids"] if WORDS[id] not in hidden]


def test_ids_that_the_tokenizer_lacks_are_counted_and_warned_of_once(train, tmp_path, caplog):
    run = train(*VARIED, f"{MODEL}.path={save_model(tmp_path, vocab_size=16)}")
    unknown = sum(id >= len(WORDS) for line in run.responses() for id in line["response_ids"])
    assert run.metrics[0]["response/unknown_tokens"] == unknown > 0
    assert caplog.text.count("that its tokenizer does not have") == 1


def test_the_banner_says_that_the_reference_lacks_a_continued_adapter(train, tiny, tmp_path):
    run = train(ONE_STEP, "trainer.save_freq=1", f"{MODEL}.lora_rank=4")
    assert main(["export", str(run.folder), "--out", f"{tmp_path}/adapter", "--adapter"]) == 0
    for kl in (False, True):
        settings = [f"{MODEL}.lora_adapter_path={tmp_path}/adapter", f"{ACTOR}.use_kl_loss={kl}"]
        banner = run_preflight(load_config(tiny.overrides(tmp_path, *settings))).describe()
        assert ("the base model without lora_adapter_path" in banner) == kl


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [("n=8 do_sample=true", "temperature=1.0"), ("n=8 temperature=1", "do_sample=true"), ("n=1", None)],
)
def test_validation_that_cannot_sample_is_warned_of(settings, remedy, tiny, tmp_path, caplog):
    overrides = [f"{ROLLOUT}.val_kwargs.{setting}" for setting in settings.split()]
    run_preflight(load_config(tiny.overrides(tmp_path, *overrides)))
    expected = f"8 answers will be equal. To sample, set {ROLLOUT}.val_kwargs.{remedy}."
    assert expected in caplog.text if remedy else "greedily" not in caplog.text


def test_an_episode_with_no_token_in_its_loss_mask_is_not_trained_on():
    def episode(*mask):
        sequence = TokenSequence(None, np.ones(len(mask)), np.array(mask), {})
        return Episode(None, [sequence], "", "stop", _score=Score(1.0, 1.0, {}))

    group = Group(None, 0, None, [episode(True, True), episode(False)])
    assert [is_usable(one, group) for one in group.episodes] == [True, False]
