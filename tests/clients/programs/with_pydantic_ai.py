import sys

from pydantic_ai import Agent
from weather import QUESTION, get_weather

agent = Agent(sys.argv[1], tools=[get_weather])
print(
    agent.run_stream_sync(QUESTION).get_output() if "stream" in sys.argv else agent.run_sync(QUESTION).output
)
