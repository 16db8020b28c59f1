"""What every program here asks, and the tool that it offers. Each prints the model's last answer."""

QUESTION = "What is the weather in Paris?"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def get_weather(city: str) -> str:
    """Look up the weather in a city."""
    return f"{city} has marmalade skies"
