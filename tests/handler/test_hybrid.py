"""A model with recurrent layers through the real TorchServe, with speculation and across a restart."""

from tests.engine.helpers import generate, make_engine
from tests.engine.models.recent import save_recent_model
from tests.handler.servers import serving

SYSTEM = {"role": "system", "content": "The quick brown fox jumps over the lazy dog. " * 3}


def user(text):
    return {"role": "user", "content": text}


def test_chats_hit_up_to_their_last_shared_message_and_change_no_reply(tmp_path):
    model = save_recent_model(tmp_path / "model", "qwen3_5_moe_text")
    offline = make_engine(model, prefix_cache=False)
    settings = ["offload.disk_path=kv", "speculative.method=draft", "speculative.model=model"]
    options = [f"--set={each}" for each in (*settings, "speculative.adaptive=false", "kv_cache_tokens=2048")]

    def check(client, shared, *rest):
        messages, render = [*shared, *rest], offline.tokenizer.render_chat
        reply = client.chat.completions.create(model="any", messages=messages, temperature=0, max_tokens=12)
        assert reply.choices[0].message.content == generate(offline, render(messages), max_tokens=12).text
        assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0
        if shared:
            (text,) = render(shared, add_generation_prompt=False)
            length = len(offline.tokenizer.encode(text.text, add_special_tokens=False))
            assert reply.usage.prompt_tokens_details.cached_tokens >= length
        return {"role": "assistant", "content": reply.choices[0].message.content}

    first_turn = [SYSTEM, user("What about the weather?")]
    with serving(model, tmp_path, *options) as server, server.client() as client:
        second_turn = [*first_turn, check(client, [], *first_turn), user("And tomorrow?")]
        answer = check(client, first_turn, *second_turn[2:])
        check(client, [SYSTEM], user("Names?"))
    with serving(model, tmp_path, *options) as server, server.client() as client:
        check(client, [SYSTEM], user("Places?"))
        check(client, second_turn, answer, user("Thanks."))
