import anthropic
from weather import QUESTION, get_weather

runner = anthropic.Anthropic().beta.messages.tool_runner(
    model="local",
    max_tokens=256,
    tools=[anthropic.beta_tool(get_weather)],
    messages=[{"role": "user", "content": QUESTION}],
    stream=True,
)
print(runner.until_done().content[0].text)
