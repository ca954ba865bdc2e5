"""PPO and GRPO on stock transformers, one sequence at a time. It shares no code with the product."""

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification


def load(path, auto_class=AutoModelForCausalLM):
    config = transformers.AutoConfig.from_pretrained(path)
    if auto_class is AutoModelForCausalLM and hasattr(config, "vision_config"):
        auto_class = getattr(transformers, config.architectures[0])
    return auto_class.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


def log_probs_and_entropy(model, prompt, response, temperature=1.0):
    logits = model(torch.tensor([[*prompt, *response]], device=model.device)).logits[0, len(prompt) - 1 : -1]
    distribution = torch.distributions.Categorical(logits=logits.float() / temperature)
    return distribution.log_prob(torch.tensor(response, device=model.device)), distribution.entropy()


def sampled(line):
    return torch.tensor(line.get("response_mask", [1] * len(line["response_ids"])), dtype=torch.bool)


def gradient_of(model, loss):
    loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters()}


def policy_gradient(path, lines, advantages, temperature=1.0, entropy_coeff=0.0, kl_coef=0.0):
    """At the first update the ratio is 1, so nothing is clipped. The KL term is `kl_loss_type=kl`."""
    model, total = load(path), 0
    for line, advantage in zip(lines, advantages, strict=True):
        log_probs, entropy = log_probs_and_entropy(model, line["prompt_ids"], line["response_ids"], temperature)
        log_probs, entropy = log_probs[sampled(line)], entropy[sampled(line)]
        total += (-advantage * log_probs - entropy_coeff * entropy + kl_coef * log_probs).sum()
    return gradient_of(model, total / sum(sampled(line).sum() for line in lines))


def grpo_advantages(lines):
    def advantage(line):
        group = torch.tensor([other["score"] for other in lines if other["uid"] == line["uid"]], dtype=torch.float64)
        return float((line["score"] - group.mean()) / (group.std() + 1e-6)) if len(group) > 1 else 0.0

    return [advantage(line) for line in lines]


def gae_and_critic_gradient(path, lines, gamma, lam):
    """Whitened advantages, the critic's gradient, and its values."""
    critic, advantages, all_values, total = load(path, AutoModelForSequenceClassification), [], [], 0
    for line in lines:
        hidden = critic.model(torch.tensor([line["prompt_ids"] + line["response_ids"]])).last_hidden_state
        values = critic.score(hidden)[0, len(line["prompt_ids"]) - 1 : -1, 0][sampled(line)]
        advantage, reward, next_value, running = [], line["score"], 0.0, 0.0
        for value in reversed(values.tolist()):
            running = reward + gamma * next_value - value + gamma * lam * running
            advantage.insert(0, running)
            reward, next_value = 0.0, value
        advantages.append(torch.tensor(advantage))
        all_values.append(values.detach())
        total += 0.5 * (values - (values.detach() + advantages[-1])).square().sum()
    every = torch.cat(advantages)
    whitened = [(advantage - every.mean()) / every.std() for advantage in advantages]
    return whitened, gradient_of(critic, total / len(every)), torch.cat(all_values)
