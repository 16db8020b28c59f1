import asyncio
import sys

from agents import Agent, Runner, WebSearchTool, function_tool
from weather import QUESTION, get_weather

agent = Agent(name="Forecaster", tools=[function_tool(get_weather), WebSearchTool()])


async def streamed():
    result = Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result


print((asyncio.run(streamed()) if "stream" in sys.argv else Runner.run_sync(agent, QUESTION)).final_output)
