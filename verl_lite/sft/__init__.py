"""Supervised fine-tuning, on the trainer's own workers, loop and checkpoints.

keys.py           From the keys of verl's SFT trainers to ours
rows.py           From a row's cells to a conversation
conversations.py  From a conversation to the tokens and the mask that an episode would have left
trainer.py        The pre-flight and the step
"""
