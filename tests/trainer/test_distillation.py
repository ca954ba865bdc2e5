"""Teachers, and a reference that is not the actor's model."""

import json

import pytest
import torch
from transformers import AutoTokenizer

from tests import plain
from tests.runs import ACTOR, MODEL, ROLLOUT, VARIED, relative_gap
from tests.tiny import save_model
from tests.trainer.test_learning import LONG_RUN, RECIPES, SCORE
from verl_lite import ConfigError, DataError, ModelError

ONE_STEP = (*VARIED, "trainer.total_training_steps=1", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")
LOSS = "distillation.distillation_loss"
ALONE = (f"{LOSS}.use_task_rewards=false", f"{ROLLOUT}.n=1")


def taught_by(path):
    return ["distillation.enabled=true", f"distillation.teacher_models.teacher_model.model_path={path}"]


@pytest.fixture(scope="module")
def teachers(tmp_path_factory):
    """The second has a vocabulary with padding rows."""
    shapes = [{"seed": 7, "num_hidden_layers": 3}, {"seed": 8, "vocab_size": 16}]
    return [save_model(tmp_path_factory.mktemp("teacher"), initializer_range=0.1, **shape) for shape in shapes]


def distributions(model, line):
    logits = model(torch.tensor([line["prompt_ids"] + line["response_ids"]])).logits
    return logits[0, len(line["prompt_ids"]) - 1 : -1].log_softmax(-1)


def k3(ours, theirs, ids):
    gap = (theirs.gather(1, ids) - ours.gather(1, ids))[:, 0]
    return (gap.exp() - gap - 1).clamp(max=1)


def k1_as_an_advantage(ours, theirs, ids):
    sampled = ours.gather(1, ids)[:, 0]
    return (sampled.detach() - theirs.gather(1, ids)[:, 0]).clamp(-1, 1) * sampled


def top_three(ours, theirs, _):
    top, ids = theirs[:, : ours.shape[1]].topk(3)
    return (top.exp() * (top - ours.gather(1, ids))).sum(1).clamp(0, 1)


MODES = {k3: "k3", k1_as_an_advantage: "k1, use_policy_gradient: true", top_three: "forward_kl_topk, topk: 3"}


@pytest.mark.parametrize(("term", "alone"), [(k3, False), (k1_as_an_advantage, True), (top_three, False)])
def test_the_gradient_with_a_teacher_for_each_row(term, alone, train, tiny, teachers, tmp_path):
    rows = [json.loads(line) for line in (tiny.folder / "uneven.jsonl").read_text().splitlines()]
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps(row | {"side": int(row["prompt"] > "d")}) + "\n" for row in rows)
    )
    settings = [
        f"+distillation.teacher_models.t{side}={{key: {side}, model_path: {teachers[side]}}}" for side in (0, 1)
    ]
    settings += ["distillation={enabled: true, teacher_key: side}", f"data.train_files={tmp_path}/rows.jsonl"]
    settings += [f"{LOSS}={{loss_mode: {MODES[term]}, loss_max_clamp: 1, distillation_loss_coef: 0.5}}", *ALONE * alone]
    settings += [f"{role}.ulysses_sequence_parallel_size={1 + (term is top_three)}" for role in (ACTOR,)]
    run = train(*ONE_STEP, *settings, f"{ACTOR}.ppo_micro_batch_size_per_gpu=3", workers=2)
    lines, student, total = run.responses(), plain.load(tiny.model), 0
    for line, advantage in zip(lines, plain.grpo_advantages(lines), strict=True):
        ours, ids = distributions(student, line), torch.tensor(line["response_ids"])[:, None]
        theirs = distributions(plain.load(teachers[line["input"] > "d"]), line).detach()
        total += term(ours, theirs, ids).sum() * (1 if alone else 0.5) - advantage * ours.gather(1, ids).sum()
    expected = plain.gradient_of(student, total / sum(len(line["response_ids"]) for line in lines))
    assert relative_gap(run.first_gradient(), expected) < 1e-4
    assert {line["input"] > "d" for line in lines} == {True, False} and run.metrics[0]["actor/distillation/loss"]
    if alone:
        with pytest.raises(DataError, match="has the side 1, but the teachers' keys are 0, 2"):
            train(*settings, "distillation.teacher_models.t1.key=2")


@pytest.mark.long
def test_a_student_reaches_its_teacher_with_no_reward(train, tmp_path):
    fast = [*LONG_RUN, f"{MODEL}.enable_gradient_checkpointing=false"]
    teacher = train(*fast, *RECIPES["grpo"], "trainer.save_freq=100", f"{ACTOR}.checkpoint.save_contents=[hf_model]")
    settings = [*taught_by(teacher.folder / "global_step_100/actor/huggingface"), *ALONE, "algorithm.adv_estimator=gae"]
    settings += [
        f"{LOSS}={{loss_mode: k1, use_policy_gradient: true}}",
        "data.train_batch_size=64",
        f"{ACTOR}.optim.lr=5e-4",
    ]
    student = train(*fast, *settings, f"{MODEL}.path={save_model(tmp_path, seed=3, num_hidden_layers=1)}")
    print("teacher", teacher.metrics[-1][SCORE], "student", student.metrics[0][SCORE], student.metrics[-1][SCORE])
    assert student.metrics[0][SCORE] < 0.3 and student.metrics[-1][SCORE] >= 0.9 * teacher.metrics[-1][SCORE] > 0.8
    assert student.metrics[-1]["critic/advantages/max"] == 0 and "timing_s/values" not in student.metrics[-1]


def test_distillation_alone_needs_no_scorer(train, teachers):
    run = train(*taught_by(teachers[0]), *ALONE, "reward.custom_reward_function.path=null")
    assert run.metrics[-1]["actor/grad_norm"] > 0 == run.metrics[-1]["critic/score/max"]


def test_a_reference_of_its_own_under_lora(train, tiny, teachers):
    settings = [f"actor_rollout_ref.ref.model.path={teachers[0]}", f"{ACTOR}={{use_kl_loss: true, kl_loss_type: kl}}"]
    run = train(*ONE_STEP, *settings, f"{MODEL}.lora_rank=2")
    ours, theirs = (
        torch.cat(
            [plain.log_probs_and_entropy(model, one["prompt_ids"], one["response_ids"])[0] for one in run.responses()]
        )
        for model in (plain.load(tiny.model), plain.load(teachers[0]))
    )
    assert run.metrics[0]["actor/kl_loss"] == pytest.approx((ours - theirs).mean().item(), rel=1e-4)


def test_another_tokenizer_is_refused(train, tmp_path):
    words = (save_model(tmp_path) / "tokenizer.json").read_text()
    (tmp_path / "tokenizer.json").write_text(words.replace('"a"', '"z"').replace('"b"', '"a"').replace('"z"', '"b"'))
    assert len(AutoTokenizer.from_pretrained(tmp_path)) == 10
    for settings in (
        taught_by(tmp_path),
        [f"actor_rollout_ref.ref.model.path={tmp_path}", f"{ACTOR}.use_kl_loss=true"],
    ):
        with pytest.raises(ModelError, match=r"another tokenizer.*3 is 'b' there, and 'a' here"):
            train(*settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["distillation.teacher_models.teacher_model.model_path=null"], "needs a teacher"),
        (["distillation.teacher_models.other.model_path=x"], "needs its own key"),
        (["distillation.teacher_models.teacher_model.modelpath=x"], "Extra inputs"),
        ([f"{LOSS}.loss_mode=k1"], "use_policy_gradient=true"),
        ([*ALONE, f"{ACTOR}.entropy_coeff=0.1"], "use_task_rewards=false leaves out"),
    ],
)
def test_settings_that_are_refused(settings, expected, train):
    with pytest.raises(ConfigError, match=expected):
        train(*taught_by("x"), *settings)
