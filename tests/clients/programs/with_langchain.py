import sys

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from weather import QUESTION, get_weather

options = {"use_responses_api": True} if "responses" in sys.argv else {}
model = init_chat_model(sys.argv[1], streaming="stream" in sys.argv, **options)
print(create_agent(model, [get_weather]).invoke({"messages": QUESTION})["messages"][-1].text)
