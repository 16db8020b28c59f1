"""The prompts that a model answers to teach its drafter."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

from radixserve.engine.types.errors import StartupError

# Text to continue, token ids, or a conversation.
Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_MAX_HELD_OUT = 16

_SUBJECTS = """
    photosynthesis, black holes, the water cycle, glaciers, evolution, earthquakes, electricity, gravity, DNA,
    climate change, the solar system, the human brain, coral reefs, chemical reactions, renewable energy,
    the Roman Empire, the French Revolution, the Second World War, ancient Egypt, the Industrial Revolution,
    the printing press, the Cold War, democracy, human rights, inflation, the minimum wage, taxes, marketing,
    remote work, small businesses, supply chains, contracts, machine learning, neural networks, databases,
    the internet, cloud computing, encryption, operating systems, version control, compilers, smartphones,
    social media, electric cars, robots, sleep, nutrition, exercise, stress, meditation, friendship,
    parenting, education, language learning, jazz, classical music, modern art, poetry, Shakespeare, cinema,
    photography, architecture, football, chess, video games, coffee, Italian food, gardening, Japan, Brazil,
    India, Paris, the Amazon rainforest, dogs, whales, probability, prime numbers, calculus, ethics, free will
"""
_GOALS = """
    make soup, cook a quick dinner, prepare for a job interview, save money, buy a house, learn to swim,
    train for a race, plan a holiday, write a report, give a presentation, start a company, fix a flat tire,
    study for an exam, lead a team, build a website, speed up a slow laptop, keep my accounts secure,
    make new friends, move to another city, ask for a raise, stop putting things off, look after a cat,
    paint a room, debug a program, deploy a web service, design a survey, eat more healthily, write a novel
"""
_PROGRAMS = """
    reverses a string, checks whether a number is prime, sorts a list, flattens a nested array,
    counts the words in a file, does a binary search, computes a factorial, removes duplicates from a list,
    parses a JSON document, validates an email address, finds the largest element, multiplies two matrices,
    implements a stack, walks a binary tree, downloads a web page, averages a column of a CSV file,
    converts Celsius to Fahrenheit, finds the shortest path in a graph, formats a date, caches its results
"""
_CHARACTERS = """
    a lonely astronaut, a curious child, an old fisherman, a young detective, a friendly dragon,
    a retired teacher, two rival cooks, a lost robot, a village doctor, a travelling musician, a clever fox,
    a queen in exile, a night-shift nurse, a student far from home
"""
_OCCASIONS = """
    ask for a day off, thank a colleague, apologize for a late delivery, invite a friend to dinner,
    apply for a job, reschedule a meeting, complain about a broken product, announce a new feature,
    welcome a new employee, ask a professor for advice, cancel a subscription, follow up on an invoice
"""
_PASSAGES = """
    The council voted today to close the old bridge for repairs. Buses will take the northern road until
    March, and shop owners fear that they will lose customers during the holidays.

    hi maria, i looked at you're draft and its mostly good but the budget section need more detail. can you
    send me the new numbers before friday so we can show it to the client

    Doctors followed 2,400 adults for ten years. Those who walked for thirty minutes a day had a lower risk
    of heart disease, although the study could not show that walking was the cause.

    I bought these headphones last month. The sound is excellent and the battery lasts all week, but the case
    feels cheap and customer service never answered my question.

    The server stopped responding at 14:05 because its disk was full. Engineers deleted old log files,
    restarted the service and added an alert to prevent the problem from happening again.

    Tom had never seen the sea. When the train finally came out of the hills, he pressed his face to the
    window and forgot all about the letter in his pocket.

    Revenue grew by 12% in the third quarter, driven by strong demand in Asia. Costs also rose, and the
    company expects profits to stay flat for the rest of the year.
"""


def _items(text: str, separator: str = ",") -> list[str]:
    return [" ".join(item.split()) for item in text.split(separator)]


# The share of the prompts, the templates, and what fills them.
_KINDS: list[tuple[int, list[str], list[str]]] = [
    (
        9,
        [
            "Explain {} in simple terms.",
            "What should everyone know about {}?",
            "Why do people care about {}?",
            "Give me a short history of {}.",
            "List five facts about {}.",
            "Write a paragraph about {}.",
            "Tell me about {}, with an example.",
            "What are some common misconceptions about {}?",
            "Discuss the benefits and problems that come with {}.",
            "Write the opening of a blog post on {}.",
            "Can you describe the main ideas behind {}?",
            "Write three quiz questions on {}, and answer them.",
        ],
        _items(_SUBJECTS),
    ),
    (
        3,
        ["How do I {}?", "I want to {}. Any advice?", "Give me a step-by-step plan to {}.", "Help me {}."],
        _items(_GOALS),
    ),
    (
        3,
        [
            "Write a Python function that {}.",
            "Show me Python code that {}, and explain how it works.",
            "Write a JavaScript function that {}.",
            "How would I write a C++ program that {}?",
            "Write a Java method that {}.",
        ],
        _items(_PROGRAMS),
    ),
    (
        2,
        ["Write a short story about {}.", "Write a poem about {}.", "Describe a day in the life of {}."],
        _items(_CHARACTERS),
    ),
    (1, ["Write an email to {}.", "Draft a short, polite message to {}."], _items(_OCCASIONS)),
    (
        1,
        [
            "Summarize this text:\n\n{}",
            "Rewrite this more formally:\n\n{}",
            "Correct any mistakes:\n\n{}",
            "{}\n\nWhat are the key points?",
            "Put the facts of this text into JSON:\n\n{}",
            "Continue this text:\n\n{}",
        ],
        _items(_PASSAGES, "\n\n"),
    ),
    (
        1,
        [
            "A shop sells {} boxes a day at $4 each. How much does it earn in a week?",
            "Solve 3x + 6 = {} step by step.",
            "What is 15% of {}? Show your work.",
            "A car drives {} km in 3 hours. What is its average speed?",
        ],
        [str(number) for number in range(12, 400, 27)],
    ),
]

# On other subjects and in other words than the prompts above.
_HELD_OUT = [
    "Why is the sky blue?",
    "Who was Marie Curie, and what is she remembered for?",
    "My tomato plants have yellow leaves. What could be wrong?",
    "What's the difference between a virus and a bacterium?",
    "Implement the Fibonacci sequence in Python.",
    "Suggest some things to do on a rainy weekend with children.",
    "Tell a bedtime tale in which a lighthouse keeper finds a bottle.",
    "Is it better to rent or to lease office equipment?",
    "How does a refrigerator keep food cold?",
    "Compose a note telling my neighbours about a party on Saturday.",
    "What does a SQL join do?",
    "Compare living in the countryside with living in a big town.",
]


def choose_prompts(given: Sequence[Prompt] | None) -> tuple[list[Prompt], list[Prompt]]:
    """Prompts to train on, in the order of use, and prompts to hold out. Every run chooses the same."""
    generator = random.Random(0)
    if given is None:
        shares = [share for share, _, _ in _KINDS]
        kinds = generator.choices(_KINDS, shares, k=8000)
        texts = [generator.choice(templates).format(generator.choice(fills)) for _, templates, fills in kinds]
        return _as_chats(texts), _as_chats(_HELD_OUT)
    distinct = list({repr(prompt): prompt for prompt in given}.values())
    if len(distinct) < 2:
        raise StartupError("--data needs at least two different prompts, as some are held out")
    generator.shuffle(distinct)
    num_held_out = min(_MAX_HELD_OUT, -(-len(distinct) // 10))
    return distinct[num_held_out:], distinct[:num_held_out]


def _as_chats(texts: Sequence[str]) -> list[Prompt]:
    return [[{"role": "user", "content": text}] for text in texts]
