"""Tools as they are written for verl. Only a tool process imports this file."""

from verl.tools.base_tool import BaseTool
from verl.tools.function_tool import function_tool
from verl.tools.schemas import ToolResponse
from verl.utils.rollout_trace import rollout_trace_op


class Look(BaseTool):
    def __init__(self, config, tool_schema):
        super().__init__(config, tool_schema)
        self.secrets = {}

    async def create(self, instance_id=None, **kwargs):
        instance_id, response = await super().create(instance_id)
        self.secrets[instance_id] = kwargs["create_kwargs"]["secret"]
        return instance_id, response

    @rollout_trace_op
    async def execute(self, instance_id, parameters, **kwargs):
        fields = kwargs["agent_data"].extra_fields
        fields["looks"], fields["unreleased"] = fields.get("looks", 0) + 1, len(self.secrets) - 1
        return ToolResponse(text=self.secrets[instance_id]), 0.25, {"depth": fields["looks"], "note": "no number"}

    async def release(self, instance_id, **kwargs):
        del self.secrets[instance_id]


@function_tool("twice")
def double(number: int) -> tuple:
    """Doubles a number.

    Args:
        number: Any integer.
    """
    return 2 * number, 0.5
