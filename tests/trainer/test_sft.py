"""Supervised fine-tuning, against stock transformers and against the tokens that RL leaves."""

import json
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from tests import plain
from tests.agents.chat import TEMPLATE, chat_overrides, save_chat_model
from tests.pictures.families import save_picture_rows, save_vision_model, stock_log_probs, stock_prompt
from tests.runs import MODEL, ROOT, Run, relative_gap
from verl_lite.cli.main import main
from verl_lite.data.records import Place
from verl_lite.errors import CheckpointError, RefusedError
from verl_lite.evaluation.targets import configs_for, find_targets
from verl_lite.sft.keys import load_sft_config
from verl_lite.sft.rows import read_conversation
from verl_lite.sft.trainer import SftTrainer


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


CONVERSATIONS = [chat("a b", "c"), chat("look", "a b c d a", "b b", "d"), chat("a b", "c d"), chat("d " * 20, "a", "b")]


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"))


@pytest.fixture
def settings(model, tmp_path):
    rows = save(tmp_path / "rows.jsonl", [{"messages": messages} for messages in CONVERSATIONS])
    data = [f"data.train_files={rows}", "data.train_batch_size=4", "data.max_length=64"]
    run = [f"trainer.default_local_dir={tmp_path}/run", "trainer.device=cpu", "trainer.total_epochs=1"]
    return [f"model.path={model}", *data, *run]


@pytest.fixture
def fine_tune(settings, on_warm_workers, tmp_path):
    def run(*overrides):
        with on_warm_workers():
            SftTrainer(load_sft_config([*settings, *overrides])).fit()
        return Run(tmp_path / "run")

    return run


def read(settings, *overrides):
    """Each conversation's tokens and mask."""
    conversations = SftTrainer.check(load_sft_config([*settings, *overrides])).context.inputs.train
    return [
        (
            one.ids.tolist(),
            [int(any(start <= at < stop for start, stop in one.ground_truth)) for at in range(len(one.ids))],
        )
        for one in conversations
    ]


def stock_loss(model, folder):
    """transformers' own loss, on one padded batch with the labels of each assistant's words and its <eos>."""
    tokenizer, rows = AutoTokenizer.from_pretrained(folder), []
    for messages in CONVERSATIONS:
        rows.append([])
        for message in messages:
            role, *words = tokenizer.encode(f"<{message['role']}> {message['content']} <eos>")
            rows[-1] += [(role, -100), *((word, word if message["role"] == "assistant" else -100) for word in words)]
    ids, labels = torch.tensor([row + [(0, -100)] * (40 - len(row)) for row in rows]).unbind(-1)
    return model(ids, labels=labels.contiguous()).loss


@pytest.mark.parametrize(
    "layout",
    [[], ["trainer.n_gpus_per_node=2", "data.use_dynamic_bsz=false", "data.micro_batch_size_per_gpu=1"]],
    ids=["1 worker", "2 workers"],
)
def test_the_loss_and_gradient_are_stock_transformers(layout, fine_tune, model, tmp_path):
    run = fine_tune(*layout, "optim.clip_grad=1e9", "optim.lr=1e-3", f"data.val_files={tmp_path}/rows.jsonl")
    stock = plain.load(model)
    loss = stock_loss(stock, model)
    before, after = run.metrics
    assert after["train/loss"] == pytest.approx(loss.item(), rel=1e-5) == before["val/loss"]
    assert relative_gap(run.first_gradient(), plain.gradient_of(stock, loss)) < 1e-5
    trained = plain.load(run.folder / "global_step_1/actor/model")
    assert after["val/loss"] == pytest.approx(stock_loss(trained, model).item(), rel=1e-5)
    assert after["val/loss"] < before["val/loss"]


def test_a_resumed_run_ends_with_the_same_weights(fine_tune, tmp_path):
    short = ["data.train_batch_size=2", "trainer.total_epochs=2", "trainer.save_freq=after_each_epoch"]
    run = fine_tune(*short)
    resuming = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={run.folder}/global_step_2"]
    fine_tune(*short, *resuming, f"trainer.default_local_dir={tmp_path}/resumed")
    assert relative_gap(Run(tmp_path / "resumed").weights(4), run.weights(4)) == 0
    assert main(["check", "--config-name", str(run.folder / "config.yaml")]) == 0


def test_the_run_folder_is_the_next_runs_model_with_its_adapter_merged(fine_tune, train, model, tmp_path):
    warm = fine_tune("model.lora_rank=4", "optim.lr=1e-2", f"data.val_files={tmp_path}/rows.jsonl")
    run = train(*chat_overrides(tmp_path), f"{MODEL}.path={warm.folder}", "trainer.save_last=true")
    started_from = json.loads((run.folder / "global_step_2/manifest.json").read_text())["base_model"]
    assert stock_loss(plain.load(started_from), model).item() == pytest.approx(warm.metrics[-1]["val/loss"], rel=1e-5)
    with pytest.raises(CheckpointError, match="verl-lite export"):
        train(f"{MODEL}.path={run.folder}")
    with pytest.raises(RefusedError, match="inside a checkpoint that this run would set aside"):
        fine_tune(f"model.path={warm.folder}")


def test_the_saved_model_keeps_its_templates_and_stops_where_it_was_taught_to(fine_tune, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.chat_template = {"default": TEMPLATE.replace("<eos>", "<tool>"), "tool_use": TEMPLATE}
    tokenizer.save_pretrained(base)
    run = fine_tune(f"model.path={base}")
    saved = run.folder / "global_step_1/actor/model"
    assert AutoTokenizer.from_pretrained(saved).chat_template == tokenizer.chat_template
    assert GenerationConfig.from_pretrained(saved).eos_token_id == tokenizer.encode("<eos> <tool>")
    (config,) = configs_for(find_targets([str(run.folder)], False), [], ("quickstart", None), None)
    assert config.actor_rollout_ref.model.path == str(base) and config.has_val_rows


def test_a_run_that_saved_each_epoch_resumes_under_other_settings(fine_tune):
    fine_tune("trainer.save_freq=after_each_epoch")
    run = fine_tune("trainer.save_freq=after_each_epoch", "trainer.total_epochs=2", "optim.lr=5e-6")
    assert "resume" in [event["kind"] for event in run.lines("events.jsonl")]
    assert not load_sft_config(["trainer.save_freq=after_each_epoch", "trainer.save_freq=1"]).sft.save_each_epoch


def test_the_best_lines_of_a_dump_give_their_episodes_tokens_and_mask(train, settings, tmp_path):
    code = tmp_path / "game.py"
    code.write_text("class Game:\n    def step(self, reply):\n        return 'b c', len(reply), 'a' in reply\n")
    game = [
        "reward.custom_reward_function.path=null",
        f"actor_rollout_ref.rollout.multi_turn.environment={{path: {code}, name: Game}}",
    ]
    run = train(*chat_overrides(tmp_path), *game, "actor_rollout_ref.rollout.multi_turn.max_assistant_turns=3")
    lines = run.responses(1) + run.responses(2)

    def episodes(some):
        return [
            (one["prompt_ids"] + one["response_ids"], [0] * len(one["prompt_ids"]) + one["response_mask"])
            for one in some
        ]

    shutil.copytree(run.folder / "rollouts", tmp_path / "earlier")
    shutil.copytree(tmp_path / "earlier", run.folder / "rollouts/superseded/earlier")
    best = [line for line in lines if line["score"] >= 5]
    dumps = [f"data.train_files={run.folder}/rollouts", "data.min_score=5", "data.train_batch_size=1"]
    assert 0 < len(best) < len(lines) and read(settings, *dumps) == episodes(best)
    pd.DataFrame(lines).to_csv(tmp_path / "dump.csv")
    assert read(settings, *dumps, f"data.train_files={tmp_path}/dump.csv") == episodes(best)


def test_a_table_gives_the_tokens_of_the_clean_file(settings, tmp_path):
    """The template writes c where a row thinks, d where it does not, and nothing where it leaves that open."""
    shows_thinking = "{% if enable_thinking is defined %}{{ 'c' if enable_thinking else 'd' }} {% endif %}" + TEMPLATE
    (tmp_path / "config.yaml").write_text(json.dumps({"model": {"custom_chat_template": shows_thinking}}))
    look = {"type": "function", "function": {"name": "look", "parameters": {}}}
    untrained = [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}, *chat("b", "a")]
    rows = [
        {"messages": untrained, "tools": [look], "enable_thinking": False},
        {"messages": chat("b", "a"), "enable_thinking": True},
        {"messages": chat("a", "a")},
    ]
    table = pd.DataFrame(rows).rename(columns=lambda name: name.replace("_", " ").title())
    table.to_csv(tmp_path / "table.csv")
    table.astype({"Enable Thinking": float}).to_csv(tmp_path / "numbers.csv")
    (tmp_path / "typed.csv").write_text((tmp_path / "table.csv").read_text().replace("'weight': 0", "'Weight': '0'"))
    save(tmp_path / "clean.jsonl", rows)
    save(tmp_path / "with_nan.jsonl", table.to_dict("records"))

    def tokens_of(name):
        overrides = [*settings, f"data.train_files={tmp_path / name}", "data.train_batch_size=1"]
        inputs = SftTrainer.check(load_sft_config(overrides, "config", tmp_path)).context.inputs
        return [(inputs.tokenizer.decode(one.ids), one.ground_truth) for one in inputs.train]

    clean = tokens_of("clean.jsonl")
    assert [text.split("<user>")[0].split() for text, _ in clean] == [["d", "look"], ["c"], []]
    assert clean[0][1] == [[12, 14]]
    for name in ("table.csv", "numbers.csv", "typed.csv", "with_nan.jsonl"):
        assert tokens_of(name) == clean, name


def test_a_pair_may_hold_messages_and_a_reply_that_is_other_json_stays_text(settings, tmp_path):
    pairs = [{"Prompt": one[:-1], "Completion": one[-1:]} for one in CONVERSATIONS[:3]]
    pd.DataFrame(pairs).to_csv(tmp_path / "pairs.csv")
    keys = [f"data.train_files={tmp_path}/pairs.csv", "data.response_key=completion", "data.train_batch_size=1"]
    as_pairs = read(settings, *keys)
    assert [tokens for tokens, _ in as_pairs] == [tokens for tokens, _ in read(settings)[:3]]

    config = load_sft_config([*settings, *keys])
    for reply in ('[{"role": "cook", "content": "a"}]', '[{"content": "cut'):
        conversation = read_conversation({"prompt": "a", "completion": reply}, Place("pairs.csv"), config)
        assert conversation.row.messages == chat("a", reply)


@pytest.mark.parametrize(
    ("row", "overrides", "message"),
    [
        ({"messages": chat("a")}, [], "row 2: it has nothing to train"),
        ({"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}]}, [], "row 2: it has nothing"),
        ({"messages": chat("a " * 70, "b")}, [], "row 2: it has 75 tokens, and data.max_length is 64"),
        ({"messages": chat("a " * 70, "b")}, ["data.truncation=right"], "row 2: it has nothing to train"),
        ({"messages": [*chat("a"), chat("a", "b")[1] | {"reasoning_content": "c"}]}, [], "row 2: .*reasoning_content"),
        ({"text": "a"}, [], "row 2: it has no column 'messages'"),
        ({"messages": chat("a", "b"), "tools": "[{"}, [], "row 2: 'tools' is not valid JSON"),
        ({"messages": chat("a", "b"), "tools": [{"type": "function"}]}, [], "row 2: a tool must be a schema with"),
        ({"messages": chat("a", "b"), "enable_thinking": "some"}, [], "row 2: 'enable_thinking' must be true or"),
        ({"messages": [*chat("a"), chat("a", "b")[1] | {"weight": 0.5}]}, [], "row 2: 'weight' must be true or"),
        ({"prompt_ids": [2], "response_ids": [8, 9], "response_mask": [1]}, [], "row 2: it has 2 response_ids"),
        ({"prompt_ids": [2], "response_ids": ["a"], "response_mask": [1]}, [], "row 2: .*list of whole numbers"),
        ({"messages": chat("a", "b")}, ["data.min_score=1"], "row 1: .*no column 'score'"),
        ({"messages": chat("a", "b")}, ["engine=megatron"], "megatron is not supported"),
        ({"messages": chat("a", "b")}, ["actor_rollout_ref.actor.use_kl_loss=true"], "cross-entropy alone"),
    ],
)
def test_bad_input_is_refused_with_its_place(row, overrides, message, settings, tmp_path):
    rows = save(tmp_path / "bad.jsonl", [{"messages": chat("a", "b")}, row])
    with pytest.raises(RefusedError, match=message):
        read(settings, f"data.train_files={rows}", *overrides)


def test_the_earlier_fsdp_trainers_keys_read_pairs_of_columns(settings, model, tmp_path):
    pairs = [{"extra_info": {"question": one[0]["content"], "answer": one[1]["content"]}} for one in CONVERSATIONS[::2]]
    pd.DataFrame(pairs).to_parquet(tmp_path / "pairs.parquet")
    earlier = [
        *(f"data.train_files={tmp_path}/pairs.parquet", "data.train_batch_size=2", "data.micro_batch_size_per_gpu=4"),
        *("data.prompt_key=extra_info", "data.response_key=extra_info", f"model.partial_pretrain={model}"),
        *("data.prompt_dict_keys=['question']", "+data.response_dict_keys=['answer']", "use_remove_padding=true"),
        *("optim.warmup_steps_ratio=0.1", "model.strategy=fsdp2", "trainer.default_hdfs_dir=null"),
    ]
    assert read(settings, *earlier) == read(settings)[::2]


@pytest.mark.parametrize("name", ["Qwen2.5-VL", "SmolVLM"])
def test_a_conversation_with_pictures_has_the_stock_loss(name, fine_tune, tmp_path):
    folder, rows = save_vision_model(tmp_path / "vision", name), save_picture_rows(tmp_path)
    records = [json.loads(line) | {"reply": "Two."} for line in rows.read_text().splitlines()]
    columns = ["data.prompt_key=prompt", "data.response_key=reply", "data.max_length=200", "data.train_batch_size=4"]
    settings = [f"model.path={folder}", f"data.train_files={save(tmp_path / 'replies.jsonl', records)}", *columns]
    run, stock, losses = fine_tune(*settings), plain.load(folder), []
    for record, (tokens, mask) in zip(records, read(settings), strict=True):
        prompt, pictures = stock_prompt(folder, record, tmp_path)
        assert tokens[: mask.index(1)] == prompt
        losses += (-stock_log_probs(stock, prompt, tokens[len(prompt) :], pictures)).tolist()
    assert run.metrics[-1]["train/loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_a_conversation_that_has_lost_its_picture_is_named(settings, tmp_path, caplog):
    folder = save_vision_model(tmp_path / "vision", "SmolVLM")
    rows = save(tmp_path / "lost.jsonl", [{"messages": chat("<image>How many?", "Two."), "image_path": "a.png"}])
    lost = [f"model.path={folder}", f"data.train_files={rows}", "data.train_batch_size=1"]
    read(settings, *lost)
    assert "lost.jsonl, row 1 has <image> in its prompt" in caplog.text
    with pytest.raises(RefusedError, match="row 1: its prompt has <image>, but it has no picture"):
        read(settings, *lost, "data.use_images=true")


@pytest.mark.long
def test_verls_command_runs_under_torchrun(model, tmp_path):
    pd.DataFrame([{"messages": messages} for messages in CONVERSATIONS]).to_parquet(tmp_path / "train.parquet")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", "--nproc_per_node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    overrides = f"""
        data.train_files={tmp_path}/train.parquet data.val_files={tmp_path}/train.parquet data.messages_key=messages
        data.train_batch_size=2 data.micro_batch_size_per_gpu=4 data.pad_mode=no_padding data.truncation=error
        data.use_dynamic_bsz=True data.max_token_len_per_gpu=2048 data.max_length=128 engine=fsdp optim=fsdp
        optim.lr=1e-4 optim.lr_warmup_steps_ratio=0.2 optim.betas=[0.9,0.95] optim.warmup_style=cosine
        engine.ulysses_sequence_parallel_size=2 engine.strategy=fsdp2 engine.fsdp_size=-1 model.path={model}
        model.use_remove_padding=True trainer.test_freq=after_each_epoch trainer.save_freq=-1 trainer.logger=console
        trainer.total_epochs=2 trainer.default_local_dir={tmp_path}/run trainer.max_ckpt_to_keep=1
        checkpoint.save_contents=[model,optimizer,extra]
    """
    command = [*torchrun, "-m", "verl_lite.main_sft", *overrides.split()]
    subprocess.run(command, check=True, timeout=300, env=os.environ | {"PYTHONPATH": str(ROOT)})
    run = Run(tmp_path / "run")
    assert len(run.pids) == 2 and [line["step"] for line in run.metrics if "val/loss" in line] == [0, 2, 4]
