import json

import openai
from weather import QUESTION, SCHEMA, get_weather

client = openai.OpenAI()
fields = {"model": "local", "tools": [{"type": "function", "name": "get_weather", "parameters": SCHEMA}]}
with client.responses.stream(input=QUESTION, **fields) as stream:
    first = stream.get_final_response()
(call,) = first.output
output = get_weather(**json.loads(call.arguments))
result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
print(client.responses.create(input=[result], previous_response_id=first.id, **fields).output_text)
