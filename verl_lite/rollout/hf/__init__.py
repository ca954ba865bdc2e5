"""The built-in generation engine, `rollout.name=hf`.

A row is a request that is decoding. It holds one batch slot, and a KV slot for each token of its context.

    engine.py          The weights, and the size of the KV pool
    scheduler.py       On the host: which requests decode. `batch_slots.py` and `kv_slots.py` keep its records.
    drafting.py        Guesses of the next tokens, while few rows are left
    decoders.py        What the scheduler asks of a model
    pooled_decoder.py  On the device: prefill and decode steps over `kv_pool.py`, with `prefill_attention.py`
                       and `pool_attention.py`
    stock_decoder.py   For a model that needs its own cache: decoding in the batches of `static_batch.py`
    sampling.py        From logits to tokens
    trials.py          Tries the fast paths at load, among them the CUDA graphs of `graphs.py`
"""
