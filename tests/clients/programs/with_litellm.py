import json
import sys

import litellm
from weather import QUESTION, SCHEMA, get_weather

tools = [{"type": "function", "function": {"name": "get_weather", "parameters": SCHEMA}}]
messages = [{"role": "user", "content": QUESTION}]
chunks = list(litellm.completion(sys.argv[1], messages, tools=tools, stream=True))
said = litellm.stream_chunk_builder(chunks).choices[0].message
(call,) = said.tool_calls
output = get_weather(**json.loads(call.function.arguments))
messages += [said, {"role": "tool", "tool_call_id": call.id, "content": output}]
print(litellm.completion(sys.argv[1], messages, tools=tools).choices[0].message.content)
