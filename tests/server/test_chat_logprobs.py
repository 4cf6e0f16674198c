"""OpenAI's `logprobs` and `top_logprobs`, through its own client."""

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from servers import events

CHAT = "/v1/chat/completions"
BODY = {"messages": [{"role": "user", "content": "hello"}], "seed": 1, "max_tokens": 6, "logprobs": True}


def test_chat_has_the_same_logprobs_streamed_and_whole(server):
    body = BODY | {"top_logprobs": 2}
    reply = ChatCompletion.model_validate(server.http.post(CHAT, json=body).json(), strict=True)
    (choice,) = reply.choices
    tokens = choice.logprobs.content
    assert len(tokens) == reply.usage.completion_tokens
    assert b"".join(bytes(token.bytes) for token in tokens).decode().startswith(choice.message.content)
    assert [token.logprob for token in tokens] == reply.token_logprobs
    assert all(token.top_logprobs[0].logprob >= token.logprob and len(token.top_logprobs) == 2 for token in tokens)
    assert not any(token.forced for token in tokens)

    stream = events(server.http.post(CHAT, json=body | {"stream": True}))
    chunks = [ChatCompletionChunk.model_validate(chunk, strict=True).choices[0] for chunk in stream]
    streamed = [token for chunk in chunks if chunk.logprobs for token in chunk.logprobs.content]
    assert [token.token for token in streamed] == [token.token for token in tokens]
    assert [token.logprob for token in streamed] == pytest.approx(reply.token_logprobs, abs=1e-4)
    assert chunks[1].delta.content == chunks[1].logprobs.content[0].token


def test_an_image_has_those_of_its_reasoning_with_the_forced_tags_marked(server):
    reply = server.client.images.generate(prompt="a red circle", extra_body={"steps": 1, "seed": 1, "logprobs": True})
    assert len(reply.token_logprobs) == len(reply.token_forced) == len(reply.token_ids)
    assert 0 < sum(reply.token_forced) < len(reply.token_ids) / 2


def test_too_many_are_refused_and_a_model_without_tokens_warns(server, z_server):
    assert "top_logprobs" in server.http.post(CHAT, json=BODY | {"top_logprobs": 21}).json()["error"]["message"]
    reply = z_server.http.post(CHAT, json=BODY | {"max_tokens": None, "size": "32x32", "steps": 1}).json()
    assert reply["choices"][0]["logprobs"] is None
    assert reply["warnings"] == ["logprobs has no effect: Z-Image has no AR phase."]
