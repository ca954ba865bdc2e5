import numpy as np
from transformers import AutoTokenizer

from tests import plain
from tests.rollout.engines import drain, groups, rollout_on, weights_of
from verl_lite.rollout.interface import Sampling
from verl_lite.rollout.stop_strings import TOKENS_BETWEEN_LOOKS, StopStrings


def test_a_response_ends_where_the_string_does_and_the_engine_soon_after(tiny):
    tokenizer, requests = AutoTokenizer.from_pretrained(tiny.model), groups(Sampling(200, stop_strings=("a b",)), n=8)
    engine, stops, done, last_step = rollout_on(tiny.model, context=256), StopStrings(tokenizer), [], {}
    engine.add(requests)
    whole = {one.id: one.tokens for one in drain(engine)}
    engine.add(requests)
    stops.watch(requests)
    for step in range(200):
        if step % 5 == 0:  # A string may straddle a change of weights.
            engine.load_weights(weights_of(plain.load(tiny.model)), step)
        done += (ended := stops.step(engine))
        last_step |= dict.fromkeys((one.id for one in ended), step)
    for one in done:
        found = np.flatnonzero((whole[one.id][:-1] == 3) & (whole[one.id][1:] == 4))
        end = found[0] + 2 if len(found) else 200
        assert one.tokens.tolist() == whole[one.id][:end].tolist() and len(one.columns["rollout_log_probs"]) == end
        assert one.finish_reason == ("stop" if len(found) else "length")
        assert last_step[one.id] < end + TOKENS_BETWEEN_LOOKS + 3
    assert len(done) == 32 and {one.finish_reason for one in done} == {"stop", "length"}
