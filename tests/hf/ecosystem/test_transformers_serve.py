import pytest
from transformers import AutoTokenizer

from tests.support.commands import BIN
from tests.support.models import load
from tests.support.serving import fine_tune_as_the_page_says, post, reply_as_the_page_says, server

pytestmark = pytest.mark.slow


@pytest.mark.thorough
def test_from_a_run_to_a_chat_server(prepared, tmp_path):
    fine_tune_as_the_page_says(tmp_path, prepared)
    assert reply_as_the_page_says(BIN / "transformers", tmp_path) == "It is strong."


@pytest.mark.parametrize("kind", ["llama", "ma with host tables and recall"])
def test_it_completes_a_text_as_generate_does(exports, tmp_path, kind):
    either = exports("model.attention=standard") if kind == "llama" else exports(tables="host", cache="recall")
    tokenizer = AutoTokenizer.from_pretrained(either)
    prompt = tokenizer("The", return_tensors="pt")
    wanted = tokenizer.decode(load(either).generate(**prompt, max_new_tokens=8)[0, prompt.input_ids.shape[1] :])
    with server([BIN / "transformers", "serve", either, "--trust-remote-code"], tmp_path) as port:
        found = post(port, "/v1/completions", model=str(either), prompt="The", max_tokens=8, temperature=0)
    assert found["choices"][0]["text"] == wanted
