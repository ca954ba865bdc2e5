"""Agents as the documentation of each library writes them. None imports verl_lite."""

import json
import zlib

LOOK = {"name": "look", "description": "Tells the secret."}
NO_ARGUMENTS = {"type": "object", "properties": {}}


def varied(text):
    return zlib.crc32(str(text).encode()) % 100 / 100


def on_openai(base_url, api_key, model, messages, ground_truth):
    from openai import OpenAI

    client = OpenAI(base_url=base_url, api_key=api_key)
    tools = [{"type": "function", "function": LOOK | {"parameters": NO_ARGUMENTS}}]
    for _ in range(3):
        message = client.chat.completions.create(model=model, messages=messages, tools=tools).choices[0].message
        messages.append(message)
        if not message.tool_calls:
            break
        for call in message.tool_calls:
            assert json.loads(call.function.arguments) == {}
            messages.append({"role": "tool", "tool_call_id": call.id, "content": ground_truth})
    return varied(message.content)


async def on_anthropic(base_url, api_key, model, messages, ground_truth):
    from anthropic import AsyncAnthropic

    tools = [LOOK | {"input_schema": NO_ARGUMENTS}]
    async with AsyncAnthropic(base_url=base_url, api_key=api_key) as client:
        for _ in range(3):
            async with client.messages.stream(model=model, max_tokens=99, messages=messages, tools=tools) as stream:
                reply = await stream.get_final_message()
            uses = [block for block in reply.content if block.type == "tool_use"]
            if not uses:
                break
            results = [{"type": "tool_result", "tool_use_id": use.id, "content": ground_truth} for use in uses]
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    return "".join(block.text for block in reply.content if block.type == "text")


async def on_openai_agents(base_url, api_key, model, messages, ground_truth):
    from agents import Agent, MaxTurnsExceeded, OpenAIResponsesModel, Runner, function_tool
    from openai import AsyncOpenAI

    @function_tool
    def look() -> str:
        """Tells the secret."""
        return ground_truth

    served = OpenAIResponsesModel(model, AsyncOpenAI(base_url=base_url, api_key=api_key))
    try:
        result = await Runner.run(
            Agent("finder", instructions="look", tools=[look], model=served), messages, max_turns=3
        )
    except MaxTurnsExceeded:
        return 0
    return varied(result.final_output)


def on_langgraph(base_url, api_key, model, messages, ground_truth):
    from langchain_openai import ChatOpenAI
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    def look() -> str:
        """Tells the secret."""
        return ground_truth

    chat = ChatOpenAI(model=model, base_url=base_url, api_key=api_key, streaming=True).bind_tools([look])
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [chat.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([look]))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    return varied(graph.compile().invoke({"messages": messages})["messages"][-1].content)


def on_smolagents(base_url, api_key, model, messages, ground_truth):
    from smolagents import OpenAIModel, ToolCallingAgent, tool

    @tool
    def look() -> str:
        """Tells the secret."""
        return "a"

    served = OpenAIModel(model, api_base=base_url, api_key=api_key)
    return varied(ToolCallingAgent([look], served, max_steps=2, verbosity_level=-1).run(messages[-1]["content"]))
