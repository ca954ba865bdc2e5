"""An episode's turns form trees: a turn whose request went on from an earlier reply is that turn's child."""

from dataclasses import dataclass

from verl_lite.batch import Context
from verl_lite.endpoint.exchange import Reply
from verl_lite.rollout.interface import Completion
from verl_lite.tools.calls import Message


@dataclass(frozen=True, eq=False)
class Lead:
    """What a request adds after its parent's turn. Without a parent, that is the whole conversation."""

    parent: "Turn | None"
    messages: list[Message]
    added: Context
    has_instructions: bool

    def context(self) -> Context:
        """All the tokens before the turn. Those of earlier turns are the ones that were sampled."""
        pieces = []
        for turn in self.ancestors():
            pieces += [turn.lead.added, Context(turn.completion.tokens)]
        return Context.joined([*pieces, self.added])

    def ancestors(self) -> list["Turn"]:
        """From the root down to the parent."""
        turns = []
        turn = self.parent
        while turn:
            turns.append(turn)
            turn = turn.lead.parent
        return turns[::-1]


@dataclass(frozen=True, eq=False)
class Turn:
    """`text` is all that the model wrote, and `message` is how that stands in a history that keeps it whole.

    `history` identifies the conversation up to and with this turn. It is None where no client could send that back.
    """

    lead: Lead
    completion: Completion
    text: str
    reply: Reply
    message: Message
    history: bytes | None
    offered_tools: bool

    def conversation(self) -> list[Message]:
        messages = []
        for turn in [*self.lead.ancestors(), self]:
            messages += [*turn.lead.messages, turn.message]
        return messages


def chains(turns: list[Turn]) -> list[list[Turn]]:
    """Each turn stands in exactly one chain, directly after its parent or at the start.

    With turns a, b (a's child), c (a's child too) and d (no parent), the chains are [a, b], [c] and [d].
    So a is trained once, and is only context for c.
    """
    found = []
    ending_in: dict[Turn | None, list[Turn]] = {}
    for turn in turns:
        chain = ending_in.pop(turn.lead.parent, None)
        if chain is None:
            chain = []
            found.append(chain)
        chain.append(turn)
        ending_in[turn] = chain
    return found
