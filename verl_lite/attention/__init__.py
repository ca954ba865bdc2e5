"""Attention over a packed row: which tokens see which, and the kernels that compute it.

A layer calls `plan.planned_attention`, which hands over to the input's `AttentionPlan`, which calls a kernel.

    plan.py           The function that we register with transformers, and the plan for training
    segments.py       Which tokens see which
    kernels.py        The list of kernels and the choice among them. Start there to add a back end.
    varlen.py         The libraries' kernels, which take separate sequences: flash-attn, torch's varlen and SDPA
    shared_prefix.py  Our kernels, which read a shared prefix once. `cpu.py` has the CPU's arithmetic.
    both_ways.py      For a model in which a picture's tokens see each other
    linear.py         A hybrid's linear attention. `packed_recurrence.py` runs it over a packed row.
    traits.py         What a model asks of a kernel
    ulysses.py        Sequence parallelism around the kernel
"""
