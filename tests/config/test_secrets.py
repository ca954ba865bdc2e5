import json
import logging
import pickle
from urllib.parse import quote

import pytest
import yaml

from verl_lite.config.keys import value_in
from verl_lite.config.loading import config_to_yaml, load_config
from verl_lite.config.secrets import has_literal_secret, shareable
from verl_lite.errors import ConfigError, Failure, RewardError
from verl_lite.preflight.settle import settle_paths
from verl_lite.utils.redaction import redact

KWARGS = "reward.custom_reward_function.reward_kwargs"
ENV_VARS = "ray_kwargs.ray_init.runtime_env.env_vars"
SECRET = "Zq7-very-private-41"


@pytest.fixture(autouse=True)
def variables(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name, value in {"JUDGE": SECRET, "N": "3", "DATA": "./data/", "FILES": "[/a,/b]", "TILDE": "~/data"}.items():
        monkeypatch.setenv(name, value)


def saved(config, key):
    return value_in(yaml.safe_load(config_to_yaml(config)), key)


def relaunched(config, folder):
    (folder / "config.yaml").write_text(config_to_yaml(config))
    return load_config([], "config", folder)


@pytest.mark.parametrize(
    "overrides",
    [
        [f"{KWARGS}.api_key=${{oc.env:JUDGE}}"],
        [f"{KWARGS}.anything='a ${{oc.env:JUDGE}} b ${{trainer.seed}} ${{now:%f}}'"],
        [f"{KWARGS}.a=${{oc.env:JUDGE}}", f"{KWARGS}.b='x${{.a}}'", f"{ENV_VARS}.C=${{{KWARGS}.b}}"],
        [f"{KWARGS}={{judges: [{{headers: {{X-Auth: 'Bearer ${{oc.env:JUDGE}}'}}}}, 1]}}"],
        [f"{ENV_VARS}.A=${{oc.env:JUDGE}}", f"{KWARGS}.all=${{{ENV_VARS}}}"],
        [f"{ENV_VARS}.A=${{oc.env:JUDGE}}", f"{KWARGS}=${{{ENV_VARS}}}"],
        [f"{KWARGS}.url='https://me:${{oc.env:JUDGE}}@host/v1'"],
        [f"{KWARGS}.a='${{oc.env:ABSENT,${{oc.env:JUDGE}}}}'", f"{KWARGS}.token='${{oc.env:JUDGE,null}}'"],
        [f"{KWARGS}.a=${{oc.env:JUDGE}}", f"{KWARGS}.b='${{oc.select:{KWARGS}.a,none}}'"],
        [rf"{KWARGS}.a='\${{kept}} \\${{oc.env:JUDGE}}'"],
        ["custom_reward_function.reward_kwargs.api_key=${oc.env:JUDGE}"],
    ],
)
def test_a_reference_stays_unresolved_and_a_relaunch_gives_the_same_config(overrides, tmp_path, caplog):
    config = load_config(overrides)
    assert SECRET in str(config.reward.custom_reward_function.reward_kwargs)
    config = pickle.loads(pickle.dumps(settle_paths(config)))
    for text in (config_to_yaml(config), json.dumps(shareable(config))):
        assert SECRET not in text and "${oc.env:JUDGE" in text
    again = relaunched(config, tmp_path)
    assert again == config and shareable(again) == shareable(config)
    assert not has_literal_secret(config) and not caplog.records
    assert redact(f"bad key {SECRET}.") == "bad key ${oc.env:JUDGE}."


@pytest.mark.parametrize(
    ("overrides", "key", "written"),
    [
        (["data.train_files=${oc.env:HOME}/t"], "data.train_files", "${oc.env:HOME}/t"),
        (["data.train_files=${oc.env:DATA}/t"], "data.train_files", ["CWD/${oc.env:DATA}/t"]),
        (["data.val_files=['${oc.env:TILDE}/v', w]"], "data.val_files", ["${oc.env:TILDE}/v", "CWD/w"]),
        (["data.val_files='${oc.decode:${oc.env:FILES}}'"], "data.val_files", "${oc.decode:${oc.env:FILES}}"),
        (["trainer.project_name=${oc.env:N}"], "trainer.default_local_dir", "CWD/checkpoints/${oc.env:N}/gsm8k"),
        (["data.max_response_length=${oc.env:N}"], "reward.reward_kwargs.max_resp_len", "${oc.env:N}"),
        (["trainer.seed=${oc.env:N}", f"{KWARGS}.n='${{oc.decode:${{trainer.seed}}}}'"], "trainer.seed", "${oc.env:N}"),
    ],
)
def test_paths_and_numbers_keep_their_references_and_hold_from_another_folder(
    overrides, key, written, tmp_path, monkeypatch
):
    config = settle_paths(load_config(overrides))
    assert json.dumps(saved(config, key)) == json.dumps(written).replace("CWD", str(tmp_path))
    (tmp_path / "config.yaml").write_text(config_to_yaml(config))
    monkeypatch.chdir("/")
    assert settle_paths(load_config([], "config", tmp_path)) == config
    assert redact(str(config.data.train_files)) == str(config.data.train_files)


def test_a_replaced_value_loses_its_reference_and_its_neighbours_do_not():
    config = load_config(["trainer.seed=${oc.env:N}", f"{KWARGS}.a=${{oc.env:JUDGE}}"])
    assert config == load_config(["trainer.seed=3", f"{KWARGS}.a={SECRET}"])
    assert shareable(config)["trainer"]["seed"] == 3
    changed = config.with_values({"trainer.seed": 4, f"{KWARGS}.b": 1})
    assert (saved(changed, "trainer.seed"), saved(changed, KWARGS)) == (4, {"a": "${oc.env:JUDGE}", "b": 1})


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        *(({name: SECRET}, {name: "***"}) for name in ("api_key", "apiKey", "token", "HF_TOKEN", "judge_key", "key")),
        *(({name: "abc"}, {name: "***"}) for name in ("password", "client_secret", "OPENAI_API_KEY_2", "auth_token")),
        ({"password": 123456}, {"password": "***"}),
        ({"api_keys": [SECRET, "b"]}, {"api_keys": ["***", "***"]}),
        ({"credentials": {"pin": SECRET}}, {"credentials": {"pin": "***"}}),
        ({"headers": [{"Authorization": f"Basic {SECRET}"}]}, {"headers": [{"Authorization": "***"}]}),
        ({"header": f"Authorization: Bearer {SECRET}"}, {"header": "Authorization: Bearer ***"}),
        ({"url": "https://me:os@host/v1"}, {"url": "https://me:***@host/v1"}),
        ({"url": f"https://{SECRET}@host"}, {"url": "https://***@host"}),
        ({"url": f"https://host/?key={SECRET}&n=1"}, {"url": "https://host/?key=***&n=1"}),
        ({"token": SECRET, "note": f"uses {SECRET}"}, {"token": "***", "note": "uses ***"}),
    ],
)
def test_a_literal_secret_is_in_config_yaml_alone(value, shown, tmp_path, caplog):
    config = load_config().with_values({KWARGS: value})
    assert has_literal_secret(config) and value_in(shareable(config), KWARGS) == shown
    assert relaunched(config, tmp_path) == config
    [warning] = caplog.messages
    assert "=${oc.env:" in warning and KWARGS in warning and "\n" not in warning and SECRET not in warning


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("command", ["go --api-key {} --n 3", "go --api-key={}", "env MY_TOKEN={} go --max-tokens 9"])
def test_a_secret_in_an_agents_command_is_masked(command, as_list):
    key = "actor_rollout_ref.rollout.multi_turn.agent.command"
    secret = f"p4ss-{len(command)}-{as_list}"
    written, shown = (command.format(one).split() if as_list else command.format(one) for one in (secret, "***"))
    config = load_config().with_values({key: written})
    assert has_literal_secret(config) and value_in(shareable(config), key) == shown
    assert secret not in redact(config.actor_rollout_ref.rollout.multi_turn.agent.description)
    assert not has_literal_secret(config.with_values({key: command.format("$OPENAI_API_KEY")}))


def test_the_default_of_a_reference_is_a_literal():
    config = load_config([f"{KWARGS}.api_key='${{oc.env:ABSENT,{SECRET}}}'"])
    assert has_literal_secret(config)
    assert value_in(shareable(config), KWARGS) == {"api_key": "${oc.env:ABSENT,***}"}


def test_ordinary_values_are_not_secrets(tmp_path):
    names = {"max_tokens": 512, "eos_token": "endoftext", "think_token": "<think>", "close_token": "</answer>"}
    names |= {"answer_key": "Answer_2024_final", "key": "ground_truth_column", "api_key_env": "OPENAI_API_KEY"}
    names |= {"token": None, "api_key": "", "use_auth_token": True, "cost_per_token": 0.1, "tokenizer": "org/m-1"}
    names |= {"credentials": str(tmp_path), "url": "ssh://git@host:22/a@b?page=2", "bypass": "always", "passes": 3}
    names |= {"weights": {"pass": 1, "fail": 0}, "positive_token": "positive", "must_pass": "all", "per_token": 1}
    config = load_config(["data.prompt_key=Question_2024_v2"]).with_values({KWARGS: names})
    assert not has_literal_secret(config)
    assert json.dumps(shareable(config)) == json.dumps(config.model_dump())


def test_a_secret_is_redacted_however_it_is_escaped():
    secret = "pä\"ss\\word/'1"
    shareable(load_config().with_values({KWARGS: {"password": secret, "api_key": "123456"}}))
    assert [redact(quote(secret)), redact(repr(secret)), redact(json.dumps(secret))] == ["***", "'***'", '"***"']
    assert json.loads(redact(json.dumps({"message": repr(secret)}))) == {"message": "'***'"}
    assert redact("0.123456 and 1234567, but 123456.") == "0.123456 and 1234567, but ***."


def test_a_key_that_the_users_code_reads_from_the_environment_is_redacted(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", SECRET)
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    load_config()
    assert redact(f"postgres {SECRET}") == "postgres ***"


@pytest.mark.parametrize(
    "overrides",
    [
        [f"{KWARGS}.api_key={SECRET}=!"],
        [f"{KWARGS}={{a: 1, password: '{SECRET}"],
        [f"{KWARGS}.api_key='{SECRET}${{'"],
        [f"{KWARGS}.api_key={SECRET}${{nowhere}}"],
        [f"{KWARGS}=[{{api_key: {SECRET}}}]"],
        [f"{KWARGS}.token={SECRET}", "custom_reward_function.reward_kwargs.token=another"],
        [f"{KWARGS}.token=${{oc.env:JUDGE}}", f"trainer.seed=${{{KWARGS}.token}}"],
        [f"reward_model.sandbox_fusion.url=https://me:{SECRET}@host"],
    ],
)
def test_a_refusal_quotes_no_secret(overrides):
    with pytest.raises(ConfigError) as error:
        load_config(overrides)
    assert SECRET not in f"{error.value} {error.value!r}"


def test_errors_and_warnings_hold_no_secret_and_no_escape_code(caplog):
    load_config([f"{KWARGS}.api_key={SECRET}"])
    error = RewardError(Failure("reward", f"401 \x1b[2J{SECRET}", stacks={0: SECRET}))
    logging.getLogger("verl_lite").warning("Skipped: %s", f"401 \x1b[2J{SECRET}")
    assert str(error).endswith(r"401 \x1b[2J***") and caplog.messages[-1] == r"Skipped: 401 \x1b[2J***"
    assert SECRET not in json.dumps(error.failure.to_dict())
